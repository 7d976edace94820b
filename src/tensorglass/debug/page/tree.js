// The tree of modules. A module's path is that of the steps, and a tensor has the name that `tensor_names` gives it.
// A tree of at most this many tensors starts fully expanded.
const MAX_EXPANDED_TENSORS = 80;
const divergingNames = new Set(report.comparison?.layers.filter((x) => x.diverges).map((x) => x.name));

// A node's `steps` are those of all that lies under it. Its children are keyed by the last parts of their paths.
function makeNode(label, path, parent) {
  return { label, path, parent, children: new Map(), steps: new Set(), tensor: null };
}

// Find a module's node, and make it if need be. Each part of a path keeps the "." or "/" in front of it.
function moduleNode(root, path) {
  let node = root;
  for (const part of path ? path.split(/(?<=.)(?=[./].)/s) : []) {
    const label = node === root ? part : part.slice(1);
    if (!node.children.has(part)) node.children.set(part, makeNode(label, node.path + part, node));
    node = node.children.get(part);
  }
  return node;
}

// Find the node for a tensor: its module's if it has that name, and else a new leaf under that.
function tensorNode(root, tensor) {
  const module = moduleNode(root, tensor.module);
  if (module !== root && tensor.name === tensor.module) return module;
  // A later call or output of a module is shortened as the module's own name is.
  const extendsPath = module !== root && tensor.name.startsWith(tensor.module);
  const label = extendsPath ? module.label + tensor.name.slice(tensor.module.length) : tensor.name;
  const leaf = makeNode(label, tensor.name, module);
  module.children.set(tensor, leaf);
  return leaf;
}

function addStep(node, number) {
  for (let above = node; above; above = above.parent) above.steps.add(number);
}

// Arrange the tensors, and the modules that have only steps, in a tree. Give its root, and each tensor's node by name.
function buildTree() {
  const root = makeNode("", "", null);
  const nodesByTensor = new Map();
  for (const tensor of report.tensors) {
    const node = tensorNode(root, tensor);
    node.tensor = tensor;
    nodesByTensor.set(tensor.name, node);
    // A tensor that is only passed on, as by `nn.Identity`, opens a step that is no part of the modules above it.
    for (const number of tensor.steps) {
      if (tensor.computed) addStep(node, number);
      else node.steps.add(number);
    }
  }
  for (const step of report.steps) {
    for (const [, module] of step.sources) addStep(moduleNode(root, module), step.number);
  }
  return { root, nodesByTensor };
}

const tree = buildTree();

// Collect into `found` the nodes whose own or whose module's path `matches`, with all those above them.
function findNodes(node, matches, found) {
  const text = `${node.path} ${node.tensor?.module ?? ""}`.toLowerCase();
  const below = [...node.children.values()].filter((child) => findNodes(child, matches, found).has(child));
  if (below.length || matches(text)) found.add(node);
  return found;
}

// Show the part of the tree that `matches`, expanded as far as the tensor named `revealed`.
function showTree(matches, revealed) {
  const shown = findNodes(tree.root, matches, new Set());
  const isSmall = [...shown].filter((node) => node.tensor).length <= MAX_EXPANDED_TENSORS;
  const target = tree.nodesByTensor.get(revealed);
  const aboveTarget = new Set();
  for (let node = target?.parent; node; node = node.parent) aboveTarget.add(node);
  const childrenOf = (node) => [...node.children.values()].filter((child) => shown.has(child));
  const titles = new Map();

  const render = (node, siblings) => {
    const title = renderTitle(node);
    titles.set(node, title[0]);
    const children = childrenOf(node);
    if (!children.length) return html("div", { class: "leaf" }, title);
    const details = html("details", {}, html("summary", { tabindex: -1 }, title));
    // A node's children are made when it opens, so that a large model costs only what is looked at.
    const expand = () => {
      const hasOnlySummary = details.children.length === 1;
      if (hasOnlySummary) populate(details, {}, children.map((child) => render(child, children)));
    };
    details.ontoggle = expand;
    details.open = isSmall || siblings.length === 1 || node.parent === tree.root || aboveTarget.has(node);
    if (details.open) expand();
    return details;
  };

  const topLevel = childrenOf(tree.root);
  setChildren(byId("tree"), topLevel.map((node) => render(node, topLevel)));
  setTabStop(byId("tree"), titles.get(target) ?? titles.get(topLevel[0]));
  if (titles.has(target)) revealInPane(titles.get(target));
}

// Make a node's label: a button that lists its steps and chooses its tensor's, and the type of that tensor.
function renderTitle({ label, path, steps, tensor }) {
  const button = html("button", { class: divergingNames.has(tensor?.name) && "bad", title: path, tabindex: -1 }, label);
  const ownSteps = tensor?.steps ?? [];
  button.onclick = () => openSteps([...steps].sort((a, b) => a - b), path, ownSteps[0]);
  let note = tensor ? ` ${tensor.type}` : "";
  if (ownSteps.length && !tensor.stored) note += " fused";
  return [markWithSteps(button, ownSteps), html("span", { class: "soft" }, note)];
}

// Have the up and down keys move through the tree, and the right and left keys open and close a module.
function setUpTree() {
  const pane = byId("tree");
  pane.addEventListener("keydown", (event) => {
    const details = event.target.closest("summary")?.parentElement;
    const wantsOpen = { ArrowRight: true, ArrowLeft: false }[event.key];
    if (!details || wantsOpen === undefined || details.open === wantsOpen) return;
    details.open = wantsOpen;
    event.preventDefault();
    event.stopImmediatePropagation();
  });
  const isHidden = (button) => button.matches("details:not([open]) > :not(summary) *");
  rove(pane, () => [...pane.querySelectorAll("button")].filter((button) => !isHidden(button)));
}
