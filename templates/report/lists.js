// Filters, sorts and pages the lists of lists.html.j2. It only hides and moves what is there.

function passes(item, field) {
  const { choice, least, most } = field.dataset;
  if (choice) return item.dataset[choice] === field.value;
  if (least) return Number(item.dataset[least]) >= field.valueAsNumber;
  if (most) return Number(item.dataset[most]) <= field.valueAsNumber;
  if (field.name !== "search") return true;
  return item.textContent.toLowerCase().includes(field.value.toLowerCase());
}

function sorted(items, order) {
  const [sign, key] = order.startsWith("-") ? [-1, order.slice(1)] : [1, order];
  // What has no number, such as a rollout without a reward, comes last either way.
  const rank = (item) => (isNaN(item.dataset[key]) ? Number.MAX_VALUE : sign * item.dataset[key]);
  return [...items].sort((a, b) => rank(a) - rank(b));
}

function connectList(list) {
  const [form, holder, more] = ["form", ".items", ".more"].map((each) => list.querySelector(each));
  const items = [...holder.children];
  const pageSize = Number(list.dataset.pageSize);
  let limit = pageSize;

  function show() {
    const fields = [...form.elements].filter((field) => field.value);
    const matches = items.filter((item) => fields.every((field) => passes(item, field)));
    const shown = sorted(matches, form.elements.order?.value ?? "").slice(0, limit);
    holder.replaceChildren(...shown);
    more.hidden = shown.length === matches.length;
    list.querySelector("output").value = `Showing ${shown.length} of ${matches.length}`;
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    limit = pageSize;
    show();
  });
  more.addEventListener("click", () => {
    limit *= 2;
    show();
  });
  show();
}

document.querySelectorAll(".filtered").forEach(connectList);
