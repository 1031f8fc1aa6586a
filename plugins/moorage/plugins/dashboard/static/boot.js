// Not a module: a browser sends its origin with a request for one, and a server behind a proxy may refuse that.

import("./main.js").catch(async () => {
  const answer = await fetch("moorage/dashboard/main.js", { method: "POST" }).catch(() => null);
  const refused = answer?.status === 403;
  const remedy = `Have the proxy pass on the Host header, or set origins = ["${location.origin}"] under [server] in the config.`;
  const textContent = refused ? `The server does not know this page's address. ${remedy}` : "The page did not load whole. Reload it.";
  Object.assign(document.getElementById("trouble"), { textContent, hidden: false });
  document.getElementById("health").textContent = refused ? "refused" : "unreachable";
});
