import { StrictMode } from "react";
import { createRoot } from "react-dom/client";
import { useChat } from "./useChat";

function App() {
  const { messages, answer, error, send, stop } = useChat();
  return (
    <main>
      {messages.map(({ role, content }, index) => (
        <p key={index} className={role}>
          {content}
        </p>
      ))}
      {answer !== null && <p className="ASSISTANT">{answer || "…"}</p>}
      {error && <p role="alert">{error}</p>}
      <form action={(fields) => send(String(fields.get("message")))}>
        <input name="message" aria-label="Message" autoComplete="off" required autoFocus />
        <button disabled={answer !== null}>Send</button>
        <button type="button" disabled={answer === null} onClick={stop}>
          Stop
        </button>
      </form>
    </main>
  );
}

createRoot(document.getElementById("root")!).render(
  <StrictMode>
    <App />
  </StrictMode>,
);
