type Props = {
  label: string;
  action: string;
  maxLength: number;
  writing: boolean;
  onAsk: (text: string) => void;
  onStop: () => void;
};

/** A line of input, whose button stops the answer while there is one. */
export function Ask({ label, action, maxLength, writing, onAsk, onStop }: Props) {
  return (
    <form action={(fields) => onAsk(String(fields.get("text")))}>
      <input name="text" aria-label={label} placeholder={label} maxLength={maxLength} required />
      <button disabled={writing} hidden={writing}>
        {action}
      </button>
      {/* It appears under the pointer, so a double click's second half must not press it. */}
      <button type="button" hidden={!writing} onClick={({ detail }) => detail < 2 && onStop()}>
        Stop
      </button>
    </form>
  );
}
