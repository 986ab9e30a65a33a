// The files of unsent messages. They live outside the components, so that a file is still read while its chat or its
// branch is not on show.

import { useLayoutEffect, useReducer } from "preact/hooks";
import { type Part, type Sessions, textOf } from "warmchat-client";
import { explain } from "../../ui/words";
import { type Destination, withFile } from "./attach";
import type { PrivateStorage } from "./stored";
import { UnsentImages } from "./unsentImages";

const LOST = "An unsent image is no longer in the browser’s storage. Attach it again.";

/** What the tab's storage holds: a document itself, or the id of an image in `UnsentImages`. */
type Saved = Part | string;

interface Item {
  saved: Saved;
  /** Missing while an image is being loaded. */
  part: Part | undefined;
}

export interface Refusal {
  /** The name of the file that was not attached. */
  file?: string;
  why: string;
}

interface Surroundings {
  sessions: Sessions;
  storage: PrivateStorage;
  /** The list's name in `storage`. */
  name: string;
  images: UnsentImages;
}

const contentOf = (part: Part) => (part.type === "image_url" ? part.image_url.url : textOf({ content: [part] }));
const imageIds = (items: Item[]) => items.flatMap(({ saved }) => (typeof saved === "string" ? saved : []));

/** The files of one unsent message, or those that one edit adds. */
export class AttachmentList {
  parts: Part[] = [];
  /** The newest first. Each stays until it is dismissed, or a file of its name is tried again. */
  refusals: Refusal[] = [];
  readonly #given: Surroundings;
  readonly #listeners = new Set<() => void>();
  #items: Item[] = [];
  #loading = false;
  // Files take turns, as each must fit beside those before it.
  #queue = Promise.resolve();
  #reading: File[] = [];
  #stopping = new AbortController();

  constructor(given: Surroundings) {
    this.#given = given;
  }

  /** The file that is being read. */
  get reading(): File | undefined {
    return this.#reading[0];
  }

  /** Whether `parts` is about to change. */
  get changing(): boolean {
    return this.#loading || this.#reading.length > 0;
  }

  subscribe(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  /** Takes up what the list held before a reload. */
  restore(): void {
    const saved = this.#given.storage.recall<Saved[]>(this.#given.name) ?? [];
    this.#loading = saved.some((each) => typeof each === "string");
    this.#set(saved.map((each) => ({ saved: each, part: typeof each === "string" ? undefined : each })));
    if (this.#loading) this.#queue = this.#loadImages();
  }

  /** `destination` is missing until the chat has connected. */
  add(files: File[], destination: Destination | undefined): void {
    this.refusals = this.refusals.filter(({ file }) => !files.some(({ name }) => name === file));
    const { signal } = this.#stopping;
    for (const file of files) {
      this.#reading.push(file);
      this.#queue = this.#queue.then(async () => {
        const failure = await this.#read(file, destination, signal).catch((error) => explain(error));
        if (signal.aborted) return;
        if (failure) this.refusals = [{ file: file.name, why: failure }, ...this.refusals];
        this.#reading.shift();
        this.#announce();
      });
    }
    this.#announce();
  }

  remove(gone: Part[]): void {
    if (gone.length) this.#set(this.#items.filter(({ part }) => !(part && gone.includes(part))));
  }

  /** Removes those that a stored message holds, once any images have been loaded to compare. */
  removeSent(sent: Part[]): void {
    const contents = new Set(sent.map(contentOf));
    const remove = () => this.remove(this.parts.filter((part) => contents.has(contentOf(part))));
    if (this.#loading) this.#queue = this.#queue.then(remove);
    else remove();
  }

  dismissRefusals(): void {
    this.refusals = [];
    this.#announce();
  }

  /** Gives up the files that have not been read yet. */
  stopReading(): void {
    this.#stopping.abort();
    this.#stopping = new AbortController();
    this.#reading = [];
    if (!this.#loading) this.#queue = Promise.resolve();
    this.#announce();
  }

  clear(): void {
    this.stopReading();
    this.dismissRefusals();
    this.#set([]);
  }

  async #loadImages(): Promise<void> {
    for (const item of this.#items) {
      const url = typeof item.saved === "string" && (await this.#given.images.load(item.saved));
      if (url) item.part = { type: "image_url", image_url: { url } };
    }
    if (this.#items.some(({ part }) => !part)) this.refusals = [{ why: LOST }];
    this.#loading = false;
    this.#set(this.#items.filter(({ part }) => part));
  }

  async #read(file: File, destination: Destination | undefined, signal: AbortSignal): Promise<void> {
    signal.throwIfAborted();
    if (!destination) throw new Error("files can be attached once the chat has connected");
    const { sessions, images } = this.#given;
    const before = this.#items;
    const itemOf = async (part: Part): Promise<Item> =>
      before.find((item) => item.part === part) ?? {
        part,
        saved: part.type === "image_url" ? await images.save(part.image_url.url) : part,
      };
    const after = await Promise.all((await withFile(this.parts, file, destination, { sessions, signal })).map(itemOf));
    // Meanwhile some may have been removed or sent, and those stay out.
    const isWanted = (index: number) => !before[index] || this.#items.includes(before[index]);
    if (!signal.aborted) this.#set(after.filter((_, index) => isWanted(index)));
    images.remove(imageIds(after.filter((item) => !this.#items.includes(item))));
  }

  #set(items: Item[]): void {
    const { storage, name, images } = this.#given;
    images.remove(imageIds(this.#items.filter((item) => !items.includes(item))));
    storage.remember(name, items.length > 0 && items.map(({ saved }) => saved));
    this.#items = items;
    this.parts = items.flatMap(({ part }) => part ?? []);
    this.#announce();
  }

  #announce(): void {
    for (const listener of this.#listeners) listener();
  }
}

/** All of one identity's lists in this tab. */
export class AttachmentLists {
  readonly #identity: string;
  readonly #sessions: Sessions;
  readonly #storage: PrivateStorage;
  readonly #lists = new Map<string, AttachmentList>();

  constructor(identity: string, sessions: Sessions, storage: PrivateStorage) {
    this.#identity = identity;
    this.#sessions = sessions;
    this.#storage = storage;
  }

  /** The list of a chat's next message, or of the edit of the message `edited`. */
  of(session: string, edited?: string): AttachmentList {
    const name = edited ? `added-${edited}.${session}` : `documents.${session}`;
    let list = this.#lists.get(name);
    if (!list) {
      const images = new UnsentImages(this.#identity, session);
      list = new AttachmentList({ sessions: this.#sessions, storage: this.#storage, name, images });
      this.#lists.set(name, list);
      list.restore();
    }
    return list;
  }

  forgetChat(session: string): Promise<void> {
    for (const [name, list] of this.#lists) if (name.endsWith(`.${session}`)) list.clear();
    return new UnsentImages(this.#identity, session).removeAll();
  }
}

/** Draws again whenever the list changes. */
export function useAttachments(list: AttachmentList): AttachmentList {
  const [, redraw] = useReducer<number, void>((count) => count + 1, 0);
  useLayoutEffect(() => list.subscribe(redraw), [list]);
  return list;
}
