// The server's routes. A key lasts as long as the tab, and goes only in a header.

const KEY = "moorage-key";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const useKey = (key) => sessionStorage.setItem(KEY, key);
export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export async function ask(route, body, signal) {
  const response = await fetch(`moorage/${route}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: hasKey() ? { "x-api-key": sessionStorage.getItem(KEY) } : {},
    signal,
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Refusal(response.status, answer.error ?? `The server answered ${response.status}.`);
  return answer;
}
