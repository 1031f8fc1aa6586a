// The message that is being written: its text, its images, and the notes about it.

import { button, byId, element, show } from "./dom.js";
import { keep } from "./storage.js";

const [form, message, picker] = ["composer", "message", "images"].map(byId);

let images = []; // as data: URLs

export const picture = (src) => Object.assign(element("img"), { src, alt: "An attached image" });
export const draft = () => ({ content: message.value.trim(), images });
export const isEmpty = ({ content, images }) => !content && !images.length;
export const isSame = (one, other) => one.content === other.content && String(one.images) === String(other.images);

/** Says something beside the message box, until the next message is sent or the next file is added. */
export const note = (...children) => show("composer-note", children);

export function showImages(urls) {
  images = urls;
  const item = (url, at) => element("li", picture(url), button("button.minor", "Remove", () => setImages(images.toSpliced(at, 1))));
  show("attachments", images.map(item));
  form.dispatchEvent(new Event("change"));
}

function setImages(urls) {
  showImages(urls);
  keep("images", urls.length ? urls : null);
}

const keepText = () => keep("draft", message.value || null);

export function setDraft({ content = "", images = [] }) {
  message.value = content;
  keepText();
  setImages(images);
}

const read = (file) =>
  new Promise((resolve) => {
    const reader = Object.assign(new FileReader(), { onloadend: () => resolve(reader.result) });
    reader.readAsDataURL(file);
  });

async function attach([...files]) {
  const refusals = [];
  for (const file of files) {
    const isImage = file.type.startsWith("image/");
    const url = isImage && (await read(file));
    if (url) setImages([...images, url]);
    else refusals.push(`${file.name} ${isImage ? "cannot be read" : "is not an image"}, so it was not attached.`);
  }
  note(...refusals.map((refusal) => element("p.bad", refusal)));
}

message.addEventListener("input", keepText);
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
addEventListener("paste", ({ clipboardData: { files, types } }) => {
  // An office program copies a picture of its text along with the text.
  const isRichText = types.includes("text/plain") && types.includes("text/html");
  if (files.length && !isRichText && form.checkVisibility()) attach(files);
});
// Left to itself, the browser would open a file that is dropped anywhere on the page.
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  location.hash = "chat";
  attach(event.dataTransfer.files);
});
byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach(picker.files);
  picker.value = "";
});
