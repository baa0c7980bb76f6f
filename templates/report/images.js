// A report holds each thumbnail once, and this gives it to the other places that show it. It comes
// before lists.js, which takes items out of the page.

const thumbnails = new Map();
for (const picture of document.querySelectorAll("img[data-image]")) {
  if (picture.src) thumbnails.set(picture.dataset.image, picture.src);
  else picture.src = thumbnails.get(picture.dataset.image);
}
