// A run, a sweep or a comparison in a tab of its own. A run's tab also has its logs.

import { Widget } from "@lumino/widgets";

import { Client, Subject } from "./client";
import { follow } from "./follow";
import { compareIcon, curveIcon } from "./icon";
import { Repeat } from "./repeat";
import { element } from "./shared";

const LOG_MS = 1000;
const MOST_PIECES = 500;

class Logs {
  readonly node: HTMLElement;
  private readonly choice = element("select", "");
  private readonly text = element("pre", "");
  private readonly repeat: Repeat;
  private chosen = "";
  private cursor = "";

  constructor(
    private readonly client: Client,
    private readonly run: Subject,
  ) {
    const title = element("label", "", element("span", "nbf-title", "Log"), this.choice);
    this.node = element("section", "nbf nbf-logs", title, this.text);
    this.choice.ariaLabel = "Log";
    this.text.tabIndex = 0; // it scrolls
    this.choice.onchange = () => {
      this.chosen = this.choice.value;
      this.repeat.now();
    };
    this.repeat = new Repeat(this.node, () => this.read().then(() => LOG_MS, () => 5 * LOG_MS));
  }

  private async read(): Promise<void> {
    const { text, choice, chosen } = this;
    const news = await this.client.log(this.run, chosen, this.cursor);
    if (chosen !== this.chosen) return;
    if (news.logs.join() !== [...choice.options].map((option) => option.value).join()) {
      choice.replaceChildren(...news.logs.map((name) => new Option(name, name)));
    }
    [choice.value, this.cursor] = [news.log, news.cursor];
    const atEnd = news.replace || text.scrollTop + text.clientHeight >= text.scrollHeight - 4;
    if (news.replace) text.replaceChildren();
    if (news.text) text.append(news.text);
    if (text.childNodes.length > MOST_PIECES) text.firstChild!.remove();
    if (atEnd) text.scrollTop = text.scrollHeight;
  }

  dispose(): void {
    this.repeat.end();
  }
}

export const idOf = ({ kind, names, created }: Subject): string =>
  `nbfinetune-${kind}-${names.map(encodeURIComponent).join()}-${created?.join() ?? ""}`;

export class Tab extends Widget {
  private readonly leave: () => void;
  private logs: Logs | null = null;

  constructor(
    client: Client,
    readonly subject: Subject,
  ) {
    super();
    const { kind, names } = subject;
    this.id = idOf(subject);
    this.title.label = kind === "compare" ? `${names.length} runs` : names[0];
    this.title.caption = names.join(", ");
    this.title.icon = kind === "run" ? curveIcon : compareIcon;
    this.title.closable = true;
    this.addClass("nbf-tab");
    this.node.tabIndex = -1;
    this.leave = follow(client, this.node, subject, {
      shown: () => {
        if (kind === "run") this.node.append((this.logs = new Logs(client, subject)).node);
      },
      unavailable: (why) => this.node.append(element("p", "", why)),
    });
  }

  protected override onActivateRequest(): void {
    this.node.focus();
  }

  protected override onCloseRequest(): void {
    this.dispose();
  }

  override dispose(): void {
    this.leave();
    this.logs?.dispose();
    super.dispose();
  }
}
