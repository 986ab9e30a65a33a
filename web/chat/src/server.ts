import { Sessions } from "warmchat-client";
import { recall, remember } from "./stored";

/** The server that served this page. A new object, as after a new token, makes everything connect again. */
export interface Server {
  url: string;
  token: string | undefined;
  sessions: Sessions;
}

export function server(
  token = recall<string>("sessionStorage", "token") ?? recall<string>("localStorage", "token"),
): Server {
  const url = new URL(".", location.href).href;
  return { url, token, sessions: new Sessions(url, { token }) };
}

export function signIn(token: string, forGood: boolean): Server {
  remember("sessionStorage", "token", !forGood && token);
  remember("localStorage", "token", forGood && token);
  return server(token);
}
