// What a form's fields show. It is in their properties, and not in their text.

const UNREAD_TYPES = ["password", "hidden", "file", "image"];
/** In `autocomplete`. It also marks a password that the page has been asked to show. */
const SECRET = /password|one-time-code|\bcc-/i;

/** The text that stands for a field. Undefined for any other element. */
export function fieldText(element: Element): string | undefined {
  if (element.localName === "option") {
    const { label, selected } = element as HTMLOptionElement;
    return selected ? `${label} (selected)` : label;
  }
  const isSecret = () => SECRET.test(element.getAttribute("autocomplete") ?? "");
  if (element.localName === "select") return isSecret() ? "" : undefined;
  if (element.localName !== "input" && element.localName !== "textarea") return undefined;
  const { type, value, checked } = element as HTMLInputElement;
  if (type === "checkbox" || type === "radio") return checked ? "[x] " : "[ ] ";
  return !value || UNREAD_TYPES.includes(type) || isSecret() ? "" : ` ${value} `;
}
