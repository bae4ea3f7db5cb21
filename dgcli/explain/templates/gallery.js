const filters = [...document.querySelectorAll("select")];
const entries = [...document.querySelectorAll("article")];
const tallies = JSON.parse(document.querySelector("form").dataset.tallies);
const passes = item => filters.every(filter => !filter.value || item[filter.id] === filter.value);

function applyFilters() {
  for (const entry of entries) entry.hidden = !passes(entry.dataset);
  const shown = entries.filter(entry => !entry.hidden).length;
  const total = tallies.filter(passes).reduce((sum, tally) => sum + tally.count, 0);
  const [one, many] = { wrong: ["mistake", "mistakes"], right: ["right answer", "right answers"], "": ["image", "images"] }[
    document.getElementById("outcome").value
  ];
  const whose = document.getElementById("class").value ? "its " : "";
  document.getElementById("shown").textContent = total ? shown : "";
  document.getElementById("total").textContent = total
    ? ` of ${whose}${total.toLocaleString("en")} ${total === 1 ? one : many}.`
    : `No ${many === "mistakes" ? "wrong answers" : many}.`;
  document.getElementById("rest").hidden = shown === total;
}

document.querySelector("form").addEventListener("change", applyFilters);
// A browser restores the filters after the Back button, and only then shows the page.
addEventListener("pageshow", applyFilters);

const dialog = document.querySelector("dialog");
for (const view of document.querySelectorAll(".view")) {
  view.addEventListener("click", () => {
    dialog.style.setProperty("--aspect", view.clientWidth / view.clientHeight);
    dialog.replaceChildren(view.cloneNode(true));
    dialog.showModal();
  });
}
dialog.addEventListener("click", () => dialog.close());
