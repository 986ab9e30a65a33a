import type { Message } from "warmchat-client";
import { explain } from "../../ui/words";
import { typedText } from "./content";
import { Dialog } from "./Dialog";

const EXCERPT_LENGTH = 500;

interface Props {
  message: Message;
  onErase(): Promise<void>;
  onClose(): void;
}

/** It stays open until the server has erased the message, and shows the cause if that fails. */
export function EraseDialog({ message, onErase, onClose }: Props) {
  const excerpt = typedText(message).slice(0, EXCERPT_LENGTH);
  return (
    <Dialog title="Erase message?" action="Erase" dangerous onSubmit={() => onErase().catch(explain)} onClose={onClose}>
      {excerpt && (
        <blockquote class="excerpt" dir="auto">
          {excerpt}
        </blockquote>
      )}
      <p>It will be erased from the server, and the model will no longer read it. This cannot be undone.</p>
      <small>Its other versions, its copies in forks and replies that quote it stay until you erase them too.</small>
    </Dialog>
  );
}
