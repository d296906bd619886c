// Hosts the chart module on the server's routes.

import { Client, Gone, Subject, Unreachable, isGoing, messageOf } from "./client";
import { Repeat } from "./repeat";
import { News, View, element, watchTop } from "./shared";

const GOING_MS = 400;
const NO_ANSWER = "The server does not answer. Training goes on without it.";
const ENDED_MS = 2000; // an ended run can be resumed

export interface Hooks {
  /** The view is there. */
  shown?: () => void;
  /** This server cannot show the subject. */
  unavailable: (why: string) => void;
}

const loadPlotly = () => import("./plotly").catch(() => Promise.reject(new Unreachable()));

/** Shows a live view in `parent`. Returns the function that takes it away. */
export function follow(client: Client, parent: HTMLElement, subject: Subject, hooks: Hooks): () => void {
  const host = parent.appendChild(element("div", "nbf-host"));
  const waiting = element("p", "", NO_ANSWER);
  const unwatch = watchTop(host);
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
      const [feed, { plotly }] = await Promise.all([client.feed(subject, cursor), loadPlotly()]);
      if (ended) return 0;
      cursor = feed.cursor;
      feed.messages.forEach((message) => news.take(message));
      const first = !view;
      waiting.remove();
      view ??= new View(host, plotly, act, (what, step) => client.ofStep(subject, what, step));
      if (feed.messages.length || notice !== refusal) view.show(news, (notice = refusal));
      if (first) hooks.shown?.();
      // A run that has just been started in a cell at the foot of the window has its chart below that.
      if (first && isGoing(news.status!.state)) host.querySelector(".nbf-top-in-sight")?.scrollIntoView({ block: "nearest" });
    } catch (error) {
      if (ended) return 0;
      if (view && error instanceof Gone) {
        news.take({ removed: true });
        view.show(news);
        repeat.end();
      } else if (view) {
        view.show(news, (notice = NO_ANSWER));
      } else if (error instanceof Unreachable) {
        host.append(waiting);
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
    unwatch();
    view?.dispose();
    host.remove();
  };
  return leave;
}
