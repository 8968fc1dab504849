// The URL fragment holds the whole state, so Back, reload and a pasted URL all show the same view.

const form = getElement("controls");
const defaultParameters = new Map([...new FormData(form), ["truth", ""], ["predicted", ""]]);
let listedModel = null; // the model whose classes the select elements list
let renderedParameters = null;

const getUrlParameters = () => new URLSearchParams(location.hash.slice(1));

/** Store the controls' values and `extraParameters` in the URL. `mode` is "push" or "replace". */
function navigate(extraParameters, mode, historyState = history.state) {
  const parameters = [...new FormData(form), ...Object.entries(extraParameters)]
    .filter(([name, value]) => value && value !== defaultParameters.get(name));
  history[`${mode}State`](historyState, "", `#${new URLSearchParams(parameters)}`);
  renderFromUrl();
}

function updateControls(parameters) {
  const model = Number(isComparison && parameters.get("model") === "B");
  if (listedModel !== model) {
    listedModel = model;
    fillClassOptions(controls.truth, (image) => getTrueClass(image, model));
    fillClassOptions(controls.predicted, (image) => getValue("prediction", image, model));
    for (const element of form.querySelectorAll("[data-per-model]")) {
      element.textContent = element.dataset.perModel + (isComparison ? ` (${MODEL_TAGS[model]})` : "");
    }
  }
  controls.tab.value = defaultParameters.get("tab"); // kept if the URL names a tab that does not exist
  for (const [name, defaultValue] of defaultParameters) {
    const control = controls.namedItem(name);
    const value = parameters.get(name) ?? defaultValue;
    if (control.value !== value) control.value = value;
    if (control.selectedIndex < 0) control.selectedIndex = 0;
  }
}

function renderFromUrl() {
  const parameters = getUrlParameters();
  updateControls(parameters);
  const controlParameters = String(new URLSearchParams(new FormData(form)));
  if (controlParameters !== renderedParameters) {
    renderedParameters = controlParameters;
    const tab = controls.tab.value;
    for (const element of document.querySelectorAll("[data-tab]")) element.hidden = element.dataset.tab !== tab;
    scrollTo(0, Math.min(scrollY, document.querySelector("header").offsetHeight));
    resetGallery();
    TAB_RENDERERS[tab]?.();
  }
  const imageIndex = data.names.indexOf(parameters.get("image"));
  if (imageIndex < 0) hideImage();
  else showImage(imageIndex, parameters);
}

// Typing in one field adds one history entry, not one for each key.
form.oninput = ({ target }) => {
  const typedField = ["search", "number"].includes(target.type) ? target.name : undefined;
  navigate({}, typedField && history.state?.typedField === typedField ? "replace" : "push", { typedField });
};
form.onsubmit = (event) => event.preventDefault();
getElement("chip").onclick = () => {
  controls.subset.value = controls.explained.value = "";
  navigate({}, "push", null);
};
addEventListener("popstate", renderFromUrl);
renderFromUrl();
