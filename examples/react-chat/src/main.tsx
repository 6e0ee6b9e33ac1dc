import { StrictMode } from "react";
import { createRoot } from "react-dom/client";
import { useChat } from "./useChat";

function App() {
  const { messages, status, live, error, send, stop, retry, forget } = useChat();
  return (
    <main>
      {messages.map(({ role, content }, index) => (
        <p key={index} className={role}>
          {content}
        </p>
      ))}
      {status === "WAITING" && <p role="status">…</p>}
      {status === "RECONNECTING" && <p role="status">Reconnecting…</p>}
      {error && (
        <p role="alert">
          {error} {retry && <button onClick={retry}>Try again</button>}
          {forget && <button onClick={forget}>Forget the older half</button>}
          {!retry && !forget && "Send a shorter message."}
        </p>
      )}
      <form action={(fields) => send(String(fields.get("message")))}>
        <input name="message" aria-label="Message" autoComplete="off" required autoFocus />
        <button disabled={live}>Send</button>
        <button type="button" disabled={!live} onClick={stop}>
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
