import { StrictMode } from "react";
import { createRoot } from "react-dom/client";
import { HelpChat } from "./HelpChat";
import { RecipeCard } from "./RecipeCard";

createRoot(document.getElementById("root")!).render(
  <StrictMode>
    <main>
      <h1>Berry Kitchen</h1>
      <RecipeCard />
      <HelpChat />
    </main>
  </StrictMode>,
);
