/**
 * Calls `turn` again and again while `node` is in sight. It returns the milliseconds until its next call.
 * Lumino's Poll knows nothing of scrolling, and a notebook can hold dozens of views.
 */
export class Repeat {
  private timer = 0;
  private inSight = false;
  private busy = false;
  private again = false;
  private readonly observer = new IntersectionObserver(
    (entries) => {
      this.inSight = entries.at(-1)!.isIntersecting;
      this.now();
    },
    { rootMargin: "300px" },
  );

  constructor(
    node: HTMLElement,
    private readonly turn: () => Promise<number>,
  ) {
    this.observer.observe(node);
  }

  now(): void {
    clearTimeout(this.timer);
    this.again = this.busy;
    if (this.busy || !this.inSight) return;
    this.busy = true;
    void this.turn().then((pause) => {
      this.busy = false;
      if (this.inSight) this.timer = window.setTimeout(() => this.now(), this.again ? 0 : pause);
    });
  }

  end(): void {
    this.inSight = false;
    this.observer.disconnect();
    clearTimeout(this.timer);
  }
}
