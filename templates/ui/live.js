// Keeps a page up to date. It asks for the same address every second, and changes only what
// differs, so that the focus, the scrolling and whatever is open stay as they are. Pages work
// without it, apart from the updates.

const UPDATE_MS = 1000;
const live = document.querySelector("#live");
const [liveState, pauseButton] = live.children;
let isPaused = false;
let isAsking = false;
let isWanted = false;
let updateTimer;

// lists.js takes items out of the page, so its lists are compared as they were sent.
const sentLists = new WeakMap();
const rememberList = (list) => sentLists.set(list, list.outerHTML);
document.querySelectorAll(".filtered").forEach(rememberList);

function identity(node) {
  if (!(node instanceof Element)) return node.nodeName;
  const key = node.getAttribute("id") ?? node.getAttribute("data-key") ?? node.classList[0];
  return `${node.nodeName} ${key}`;
}

function patchAttributes(shown, sent) {
  const isTheReaders = (name) => name === "open" || name === "aria-pressed";
  for (const name of shown.getAttributeNames()) {
    if (!sent.hasAttribute(name) && !isTheReaders(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of sent.attributes) {
    if (shown.getAttribute(name) !== value && !isTheReaders(name)) shown.setAttribute(name, value);
  }
}

function patchChildren(shown, sent) {
  const unused = new Map();
  for (const child of [...shown.childNodes].reverse()) {
    const same = unused.get(identity(child)) ?? [];
    same.push(child);
    unused.set(identity(child), same);
  }
  const children = [...sent.childNodes].map((child) => {
    const earlier = unused.get(identity(child))?.pop();
    return earlier ? patched(earlier, child) : child;
  });
  const kept = new Set(children);
  for (const child of [...shown.childNodes]) if (!kept.has(child)) child.remove();
  let place = shown.firstChild;
  for (const child of children) {
    if (child === place) place = place.nextSibling;
    else shown.insertBefore(child, place);
  }
}

// Returns the node that is to be in the page.
function patched(shown, sent) {
  if (!(shown instanceof Element)) {
    if (shown.nodeValue !== sent.nodeValue) shown.nodeValue = sent.nodeValue;
  } else if (shown.matches(".filtered")) {
    if (sentLists.get(shown) === sent.outerHTML) return shown;
    sent.earlierValues = [...shown.querySelector("form").elements].map((field) => field.value);
    return sent;
  } else if (!shown.matches("#live, .readout, .pointer, noscript") && !shown.isEqualNode(sent)) {
    patchAttributes(shown, sent);
    patchChildren(shown, sent);
  }
  return shown;
}

function showPage(text) {
  const sent = new DOMParser().parseFromString(text, "text/html");
  const focused = document.activeElement;
  document.title = sent.title;
  patchChildren(document.body, sent.body);
  for (const list of document.querySelectorAll(".filtered")) {
    if (sentLists.has(list)) continue;
    rememberList(list);
    list.earlierValues?.forEach((value, n) => (list.querySelector("form")[n].value = value));
    connectList(list);
  }
  for (const field of document.querySelectorAll("form.updating [type=number]")) {
    if (field !== focused) field.value = field.defaultValue;
  }
  document.querySelectorAll(".legend").forEach((legend) => applyLegend(legend));
  if (document.activeElement !== focused) focused?.focus({ preventScroll: true });
  pinAddress();
}

function pinAddress() {
  const { address } = document.querySelector("#bar").dataset;
  if (address) history.replaceState(null, "", address + location.hash);
}

function showState(words, tone) {
  if (liveState.value !== words) liveState.value = words;
  liveState.className = tone;
}

const currentAddress = () => location.origin + location.pathname + location.search;

async function update() {
  clearTimeout(updateTimer);
  isWanted = isAsking;
  if (isAsking) return;
  isAsking = true;
  const address = currentAddress();
  const { etag } = document.querySelector("#bar").dataset;
  let isConnected = false;
  try {
    const headers = { "X-Rlrun-Update": "1", "If-None-Match": etag };
    const response = await fetch(address, { headers, cache: "no-store" });
    const text = await response.text();
    isConnected = response.status < 401;
    if (isConnected && text && address === currentAddress()) showPage(text);
  } catch (error) {
    if (isConnected) throw error;
  } finally {
    isAsking = false;
    schedule(isConnected);
  }
}

function schedule(isConnected = true) {
  clearTimeout(updateTimer);
  if (isPaused) showState("Paused", "");
  else if (isConnected) showState("Live", "good");
  else showState("No connection", "bad");
  const isUnfinished = isConnected && "unfinished" in document.querySelector("#bar").dataset;
  if (isWanted || isUnfinished) updateTimer = setTimeout(update);
  else if (!isPaused && !document.hidden) updateTimer = setTimeout(update, UPDATE_MS);
}

function go(address) {
  history.replaceState(null, "", address);
  update();
}

function submitInPlace(event, form) {
  if (event.type === "submit") event.preventDefault();
  const { step, follow } = form.elements;
  if (event.target === step && follow) follow.checked = false;
  const fields = new FormData(form);
  if (event.target.name === "source") fields.delete("step"); // its steps are others
  const query = new URLSearchParams([...fields].filter(([, value]) => value));
  go(`${form.getAttribute("action")}?${query}`);
}

listen("input", "form.updating", submitInPlace);
listen("submit", "form.updating", submitInPlace);
listen("click", "a.updating", (event, link) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.href);
});
listen("click", ".expand", () => {
  const rollouts = [...document.querySelectorAll(".rollout")];
  const opens = rollouts.some((each) => !each.open);
  for (const each of rollouts) each.open = opens;
});
pauseButton.addEventListener("click", () => {
  isPaused = !isPaused;
  pauseButton.textContent = isPaused ? "Continue" : "Pause";
  schedule();
});
document.addEventListener("visibilitychange", () => document.hidden || isPaused || update());

live.hidden = false;
pinAddress();
schedule();
