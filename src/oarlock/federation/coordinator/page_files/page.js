// Fetch the page again every 2 seconds. The server escapes all text, so nothing is built here.

// Change only the nodes that differ, which keeps open folds, scroll positions, focus and selected text.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || shown.id !== fresh.id) return shown.replaceWith(fresh);
  if (shown.nodeType === Node.TEXT_NODE) return void (shown.data = fresh.data);
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  // A section or a fold may come or go, so it is matched by its id, and other nodes by their order.
  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map((node) => node.id));
  for (const node of [...shown.children]) if (node.id && !ids.has(node.id)) node.remove();
  wanted.forEach((node, place) => {
    const kept = node.id && [...shown.children].find((child) => child.id === node.id);
    while (kept && shown.childNodes[place] !== kept) shown.childNodes[place].remove();
    const old = shown.childNodes[place];
    if (old && (kept || !(old.id || node.id))) update(old, node);
    else shown.insertBefore(node, old ?? null);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
}

let version = "";

async function refresh() {
  let trouble = "";
  try {
    const answer = await fetch(location.href, { headers: { "If-None-Match": version } });
    if (answer.ok) {
      const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
      const was = document.getElementById("alarms");
      update(document.querySelector("main"), fresh.querySelector("main"));
      if (!was) document.getElementById("alarms")?.scrollIntoView();
      document.title = fresh.title;
      version = answer.headers.get("ETag");
    } else if (answer.status !== 304) {
      trouble = `This page is out of date: ${await answer.text()}`;
    }
  } catch {
    trouble = "The coordinator has finished or stopped. This is the last that it said; for the rest, run oarlock fed status with --page.";
  }
  document.getElementById("offline").textContent = trouble;
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
