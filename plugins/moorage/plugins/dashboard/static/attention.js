// Brings what a person must read onto the screen.

const waiting = new Map(); // by the name of a page that is not open, what to show when it is

/** Scrolls to `node`. If its page is not open, marks that page's link, and scrolls once it is. */
export function reveal(node) {
  const page = node?.closest("[data-page]");
  if (!page) return;
  if (!page.hidden) return node.scrollIntoView({ block: "nearest" });
  waiting.set(page.dataset.page, node);
  document.querySelector(`nav [href="#${page.dataset.page}"]`).classList.add("unread");
}

export function revealWaiting(link) {
  const name = link.hash.slice(1);
  link.classList.remove("unread");
  reveal(waiting.get(name));
  waiting.delete(name);
}

/** Keeps `scroller` at its end as it or its `content` changes size, until the reader scrolls up. Gives a function that goes back there. */
export function followEnd(scroller, content) {
  let [follows, top] = [true, 0];
  const keepUp = () => {
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  };
  scroller.addEventListener("scroll", () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    [follows, top] = [isAtEnd || (follows && scroller.scrollTop >= top), scroller.scrollTop];
  });
  const observer = new ResizeObserver(keepUp);
  [scroller, content].forEach((node) => observer.observe(node));
  return () => {
    follows = true;
    keepUp();
    top = scroller.scrollTop;
  };
}

// The banner stays at the top of the window, so nothing may be scrolled to a place behind it.
new ResizeObserver(([{ target }]) => {
  document.documentElement.style.scrollPaddingTop = `${target.offsetHeight + 12}px`;
}).observe(document.getElementById("trouble"));
