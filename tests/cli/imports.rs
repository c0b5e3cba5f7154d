//! Imports in `src/` point down the list of layers, and form no cycles.
//!
//! This reads the sources as text, in the form that `cargo fmt` gives them. Test code may import anything.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use fancy_regex::Regex;

/// A module may import those of its own layer and of later layers. `docs/architecture.md` has the same list.
const LAYERS: &[&[&str]] = &[
    &["cli", "api"],
    &["sweep", "plan", "report", "export", "serve", "finish", "import"],
    &["train"],
    &["trackers"],
    &["run"],
    &["score"],
    &["generate"],
    &["memory"],
    &["data"],
    &["model", "placement"],
    &["adapter", "config"],
    &["ops"],
    &["backend"],
    &["hub", "http", "files"],
    &["env", "threads", "error"],
];
const TEST_CODE: [&str; 5] = ["tests", "testing", "fuzz", "fuzzed", "main"];

static USE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?m)^ *(pub\S* )?use ([^;]+);").unwrap());
static PATH: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+(?:::\w+)+").unwrap());

/// The names that lead from the crate's root to a module or an item.
type ItemPath = Vec<String>;

struct Module {
    /// What each name in a `use` stands for.
    imported: BTreeMap<String, ItemPath>,
    /// What the module's own code depends on. A name that it only re-exports is not among these.
    needs: Vec<ItemPath>,
}

/// Expands `a::{b, c::{d, e}}` to `a::b`, `a::c::d` and `a::c::e`.
fn expand(tree: &str) -> Vec<String> {
    let mut paths = Vec::new();
    let mut prefixes = vec![String::new()];
    for piece in tree.split_inclusive(['{', '}', ',']) {
        let name = piece.trim_end_matches(['{', '}', ',']).trim();
        let path = format!("{}{name}", prefixes.last().unwrap());
        if piece.ends_with('{') {
            prefixes.push(path);
        } else if !name.is_empty() {
            paths.push(path.trim_end_matches("::self").to_owned());
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

/// A path into another crate comes out as that of a child which `module` does not have.
fn absolute(path: &str, module: &[String]) -> ItemPath {
    let mut absolute = module.to_vec();
    for name in path.split("::") {
        match name {
            "crate" => absolute.clear(),
            "super" => absolute.truncate(absolute.len() - 1),
            "self" => {}
            _ => absolute.push(name.to_owned()),
        }
    }
    absolute
}

fn parse(source: &str, own_path: &[String]) -> Module {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: Vec<&str> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let code = code.join("\n");
    let body = USE.replace_all(&code, "");
    let words: BTreeSet<&str> = body.split(|c: char| !c.is_alphanumeric() && c != '_').collect();

    let mut module = Module { imported: BTreeMap::new(), needs: Vec::new() };
    for statement in USE.captures_iter(&code).map(Result::unwrap) {
        let is_public = statement.get(1).is_some();
        for import in expand(&statement[2]) {
            let name = import.rsplit([':', ' ']).next().unwrap();
            let path = absolute(import.split(" as ").next().unwrap(), own_path);
            if !is_public || words.contains(name) {
                module.needs.push(path.clone());
            }
            module.imported.insert(name.to_owned(), path);
        }
    }
    for path in PATH.find_iter(&body).map(Result::unwrap) {
        module.needs.push(absolute(path.as_str(), own_path));
    }
    module
}

fn read_modules(folder: &Path, parent: &[String], modules: &mut BTreeMap<ItemPath, Module>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if TEST_CODE.contains(&name) {
            continue;
        }
        let mut own_path = parent.to_vec();
        if name != "mod" && name != "lib" {
            own_path.push(name.to_owned());
        }
        if path.is_dir() {
            read_modules(&path, &own_path, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let module = parse(&fs::read_to_string(&path).unwrap(), &own_path);
            modules.insert(own_path, module);
        }
    }
}

/// The module that defines `item`, through any re-exports.
fn definer(item: &[String], modules: &BTreeMap<ItemPath, Module>) -> ItemPath {
    let len = (0..=item.len()).rfind(|len| modules.contains_key(&item[..*len])).unwrap_or(0);
    let (module, rest) = item.split_at(len);
    let source = rest.first().and_then(|name| modules.get(module)?.imported.get(name));
    match source {
        Some(source) if !source.starts_with(&item[..=len]) => {
            definer(&[source, &rest[1..]].concat(), modules)
        }
        _ => module.to_vec(),
    }
}

/// The imports among siblings. A folder stands for all its files, and `mod` is a sibling of its children.
fn sibling_imports(modules: &BTreeMap<ItemPath, Module>) -> BTreeMap<String, BTreeSet<String>> {
    let mut imports: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for (importer, module) in modules {
        if importer.is_empty() {
            continue;
        }
        for imported in module.needs.iter().map(|item| definer(item, modules)) {
            if imported == *importer || imported.is_empty() {
                continue;
            }
            let shared = importer.iter().zip(&imported).take_while(|(a, b)| a == b).count();
            let sibling = |path: &[String]| match path.get(..=shared) {
                Some(child) => child.join("/"),
                None => format!("{}/mod", path.join("/")),
            };
            imports.entry(sibling(importer)).or_default().insert(sibling(&imported));
        }
    }
    imports
}

fn reaches(from: &str, goal: &str, imports: &BTreeMap<String, BTreeSet<String>>) -> bool {
    let mut seen = BTreeSet::from([from]);
    let mut pending = vec![from];
    while let Some(module) = pending.pop() {
        for imported in imports.get(module).into_iter().flatten() {
            if seen.insert(imported) {
                pending.push(imported);
            }
        }
    }
    seen.contains(goal)
}

fn faults(root: &Path) -> Vec<String> {
    let mut modules = BTreeMap::new();
    read_modules(root, &[], &mut modules);
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    let mut faults = Vec::new();
    for path in modules.keys() {
        if let [top] = &path[..]
            && layer(top).is_none()
        {
            faults.push(format!("{top} is in no layer"));
        }
    }
    let imports = sibling_imports(&modules);
    for (importer, all_imported) in &imports {
        for imported in all_imported {
            if layer(imported) < layer(importer) {
                faults.push(format!("{importer} imports {imported}, which is above it"));
            } else if reaches(imported, importer, &imports) {
                faults.push(format!("{importer} imports {imported}, in a cycle"));
            }
        }
    }
    faults
}

#[test]
fn imports_point_down_and_form_no_cycle() {
    let faults = faults(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn each_kind_of_fault_is_found() {
    let root = tempfile::tempdir().unwrap();
    for (name, source) in [
        ("cli.rs", "pub fn run() {}"),
        ("stray.rs", ""),
        ("data/mod.rs", "pub use self::a::{A, Other as B};\npub use self::c::C;\nstruct Own(d::D);"),
        ("data/a.rs", "use super::{\n    b::{self, Item},\n};"),
        ("data/b.rs", "use crate::data::B;"),
        (
            "data/c.rs",
            "use super::Own;\nfn f() { crate::cli::run() }\n#[cfg(test)]\nmod tests {\nuse crate::stray;\n}",
        ),
        ("data/d.rs", "use super::Own;\n// crate::stray::f"),
    ] {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, source).unwrap();
    }
    let want = [
        "stray is in no layer",
        "data imports cli, which is above it",
        "data/a imports data/b, in a cycle",
        "data/b imports data/a, in a cycle",
        "data/d imports data/mod, in a cycle",
        "data/mod imports data/d, in a cycle",
    ];
    assert_eq!(faults(root.path()), want);
}
