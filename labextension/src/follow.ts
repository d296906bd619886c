// Hosts the chart module on the server's routes.

import { Client, Gone, Subject, isGoing, messageOf } from "./client";
import { Repeat } from "./repeat";
import { News, View, element } from "./shared";

const GOING_MS = 400;
const ENDED_MS = 2000; // an ended run can be resumed

export interface Hooks {
  /** The view is there. */
  shown?: () => void;
  /** This server cannot show the subject. */
  unavailable: (why: string) => void;
}

/** Shows a live view in `parent`. Returns the function that takes it away. */
export function follow(client: Client, parent: HTMLElement, subject: Subject, hooks: Hooks): () => void {
  const host = parent.appendChild(element("div", "nbf-host"));
  const news = new News();
  let [cursor, notice, refusal, ended] = ["", "", "", false];
  let view: View | null = null;

  const act = (action: "stop" | "resume") => {
    refusal = "";
    void client
      .act(subject, action)
      .catch((error) => (refusal = messageOf(error)))
      .then(() => repeat.now());
  };

  const turn = async (): Promise<number> => {
    try {
      const [feed, { plotly }] = await Promise.all([client.feed(subject, cursor), import("./plotly")]);
      if (ended) return 0;
      cursor = feed.cursor;
      feed.messages.forEach((message) => news.take(message));
      const first = !view;
      view ??= new View(host, plotly, act);
      if (feed.messages.length || notice !== refusal) view.show(news, (notice = refusal));
      if (first) hooks.shown?.();
    } catch (error) {
      if (ended) return 0;
      if (view) {
        notice = error instanceof Gone ? "It has been removed." : "The server does not answer. Training goes on without it.";
        view.show(news, notice);
        if (error instanceof Gone) repeat.end();
      } else {
        leave();
        hooks.unavailable(messageOf(error));
      }
      return ENDED_MS;
    }
    if (!news.whole) return turn(); // at once, so that the server reads every step while the sketch is drawn
    return isGoing(news.status!.state) && !document.hidden ? GOING_MS : ENDED_MS;
  };

  const repeat = new Repeat(host, turn);
  const leave = () => {
    ended = true;
    repeat.end();
    view?.dispose();
    host.remove();
  };
  return leave;
}
