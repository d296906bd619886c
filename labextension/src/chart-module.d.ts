// The plain ES modules that the widgets use too, in nbfinetune/notebook/static/.

declare module "*/static/view.js" {
  export class News {
    status: { name: string; state: string } | null;
    whole: boolean;
    take(message: unknown): void;
  }
  export class View {
    constructor(
      parent: HTMLElement,
      plotly: unknown,
      act: (action: "stop" | "resume") => void,
      ask: (what: "rows" | "rollouts", step: number) => Promise<unknown>,
    );
    show(news: News, notice?: string): void;
    dispose(): void;
  }
}

declare module "*/static/dom.js" {
  export function element<Tag extends keyof HTMLElementTagNameMap>(
    tag: Tag,
    className: string,
    ...children: (Node | string)[]
  ): HTMLElementTagNameMap[Tag];
  export function setText(node: HTMLElement, text: string): void;
  export function hideStill(key: string): HTMLStyleElement;
  export function watchTop(node: HTMLElement): () => void;
  export const page: { lab?: unknown };
}
