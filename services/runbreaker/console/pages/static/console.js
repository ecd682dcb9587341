// What the pages gain from a script: live figures and copy buttons. Everything else works without it.

const PAUSE_MS = 2000;

// Changes only what differs, so that focus, scroll and a screen reader's place all stay where they are.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.nodeName === "DETAILS") fresh.open = old.open;
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const kind = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = new Map();
  for (const node of old.childNodes) spare.set(kind(node), [...(spare.get(kind(node)) ?? []), node]);
  const wanted = [...fresh.childNodes].map((node) => {
    const kept = spare.get(kind(node))?.shift();
    if (kept) morph(kept, node);
    return kept ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  // Moving an element takes its focus away, so elements stay put and the blanks between them move.
  let place = old.firstChild;
  for (const node of wanted) {
    if (node.nodeType === Node.ELEMENT_NODE && node.parentNode === old) {
      while (place !== node && place.nodeType !== Node.ELEMENT_NODE) place = place.nextSibling;
    }
    if (node === place) place = place.nextSibling;
    else old.insertBefore(node, place);
  }
}

function keepLive(button) {
  let paused = false;
  const show = (text, tone) => {
    button.textContent = text;
    button.className = `live ${tone}`;
  };

  async function refresh() {
    const reply = await fetch(button.dataset.source, { redirect: "manual", signal: AbortSignal.timeout(30000) });
    if (paused) return;
    if (reply.type === "opaqueredirect") return show("Signed out: reload", "bad");
    if (reply.status === 409) return show("Signed in to another organization: reload", "bad");
    if (!reply.ok) throw new Error(reply.statusText);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    const selection = getSelection();
    const focused = document.activeElement;
    let held = false;
    for (const region of document.querySelectorAll("[data-live]")) {
      const fresh = page.getElementById(region.id);
      // Someone may be about to copy it.
      if (!selection.isCollapsed && selection.containsNode(region, true)) held = true;
      else if (fresh) morph(region, fresh);
    }
    if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
    document.title = page.title;
    if (held) show("Paused: text is selected", "plain");
    else show("Live", "good");
  }

  async function tick() {
    const began = performance.now();
    if (!paused && !document.hidden) await refresh().catch(() => show("Not updating: retrying", "bad"));
    // A slow console is asked less often.
    setTimeout(tick, Math.min(Math.max(PAUSE_MS, 4 * (performance.now() - began)), 15000));
  }

  button.addEventListener("click", () => {
    paused = !paused;
    show(paused ? "Paused" : "Live", paused ? "plain" : "good");
  });
  button.hidden = false;
  setTimeout(tick, PAUSE_MS);
}

const live = document.getElementById("live");
if (live) keepLive(live);

// A secret comes in the answer to a form. This makes a reload fetch the page, not send the form again.
if (document.getElementById("secret")) history.replaceState(null, "", location.href);

// The clipboard exists only over TLS and on localhost. Elsewhere one click selects the whole secret.
if (navigator.clipboard) {
  for (const button of document.querySelectorAll("[data-copy]")) {
    button.hidden = false;
    button.addEventListener("click", async () => {
      await navigator.clipboard.writeText(document.getElementById(button.dataset.copy).textContent);
      button.textContent = "Copied";
    });
  }
}
