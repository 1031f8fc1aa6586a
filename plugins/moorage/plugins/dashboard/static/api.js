// The server's routes. A key lasts as long as the tab, and goes only in a header.

const KEY = "moorage-key";

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const useKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);
export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** What to tell a person of a request that failed. */
export const explain = (error) => (error instanceof Refusal ? error.message : "The server does not answer.");

/** `route` is under /moorage/, unless it begins with a slash. A proxy may have put a path in front of either. */
export async function send(route, body, signal, method = body ? "POST" : "GET") {
  const key = sessionStorage.getItem(KEY);
  if (/[^!-~]/.test(key ?? "")) throw new Refusal("No key has such a character.", 401);
  const response = await fetch(route.startsWith("/") ? `.${route}` : `moorage/${route}`, {
    method,
    body: body && JSON.stringify(body),
    headers: key ? { "x-api-key": key } : {},
    cache: "no-store",
    signal,
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  if (!answer.error && [502, 503, 504].includes(response.status)) throw new Error("a proxy cannot reach the server");
  throw new Refusal(answer.error ?? `The server answered ${response.status}.`, response.status);
}

export const ask = async (route, body, signal) => (await send(route, body, signal)).json();

/** The objects of a streamed answer, one a line. A failure among them is thrown. */
export async function* follow(route, body, signal) {
  const reader = (await send(route, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.type === "failed") throw new Refusal(`${event.cause} ${event.remedy}`.trim());
      yield event;
    }
  }
}
