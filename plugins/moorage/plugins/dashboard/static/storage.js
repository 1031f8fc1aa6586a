// Keeps the chat in this browser, as records that belong to one server and one API key, and tells other tabs of each change.
//
// Version 1 has one store. A record's key is `[owner, id]`, where the id is "draft", "images", "settings", or a turn's time.
// To change a record's form, raise VERSION and convert the records in `onupgradeneeded`.

const [NAME, VERSION, STORE] = ["moorage-chat", 1, "records"];

const settled = (request) =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }));

let [database, owner, tabs, onFailure] = [];

/** Calls `apply(id, value)` for each record, and again when another tab changes one. A removed record's value is null. */
export async function openStorage(keyName, apply, failed) {
  [owner, onFailure] = [`${location.pathname} ${keyName}`, failed];
  try {
    const opening = indexedDB.open(NAME, VERSION);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: ["owner", "id"] });
    database = await settled(opening);
    database.onversionchange = () => database.close();
    const records = database.transaction(STORE).objectStore(STORE).getAll(IDBKeyRange.bound([owner], [owner, []]));
    for (const { id, value } of await settled(records)) apply(id, value);
    tabs = Object.assign(new BroadcastChannel(`${NAME} ${VERSION} ${owner}`), { onmessage: ({ data }) => apply(...data) });
  } catch (error) {
    failed(error);
  }
}

/** A null `value` removes the record. */
export function keep(id, value, { share = true } = {}) {
  if (!database) return;
  try {
    const transaction = database.transaction(STORE, "readwrite");
    transaction.onabort = () => onFailure(transaction.error);
    if (value === null) transaction.objectStore(STORE).delete([owner, id]);
    else transaction.objectStore(STORE).put({ owner, id, value });
    transaction.commit(); // at once, since the page may be about to close
    if (share) tabs?.postMessage([id, value]);
  } catch (error) {
    onFailure(error);
  }
}
