//! The direction of imports: between crates, and between each crate's top-level modules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// From the bottom. Each may use only those of earlier groups.
const CRATES: &[&[&str]] = &[
    &["uxdp-maps", "uxdp-dpdk-sys"],
    &["uxdp-core"],
    &["uxdp-vm", "uxdp-io"],
    &["uxdp-jit", "uxdp-dataplane", "uxdp-testkit"],
    &["uxdp-control"],
    &["uxdp-mirror"],
    &["uxdp", "uxdp-exec", "uxdp-profile"],
    &["uxdp-cli"],
];
const MODULES_OF_UXDP: &[&[&str]] = &[
    &["spec"],
    &["store"],
    &["load"],
    &["attach", "maps"],
    &["udp", "compare"],
    &["asynchronous"],
    &["quic"],
];

/// What each thing uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

fn folder(name: &str) -> PathBuf {
    if name == "uxdp" { ROOT.into() } else { Path::new(ROOT).join("crates").join(name) }
}

fn files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|ending| ending == "rs").then(|| path.into())),
    }
}

/// A file's tokens, without its unit tests.
fn tokens(path: &Path) -> TokenStream {
    let text = std::fs::read_to_string(path).unwrap();
    text.split("#[cfg(test)]\nmod tests {").next().unwrap().parse().unwrap()
}

/// The first names in what follows a `::`: one, or those of a group.
fn first_names(tree: &TokenTree) -> Vec<String> {
    let TokenTree::Group(group) = tree else { return vec![tree.to_string()] };
    let trees: Vec<_> = group.stream().into_iter().collect();
    trees.split(|tree| tree.to_string() == ",").filter_map(|item| Some(item.first()?.to_string())).collect()
}

/// The names at the crate's root that some tokens refer to. They are `depth` modules below it.
fn names_at_root(tokens: TokenStream, depth: usize, found: &mut BTreeSet<String>) {
    let trees: Vec<_> = tokens.into_iter().collect();
    let words: Vec<_> = trees
        .iter()
        .map(|tree| if let TokenTree::Group(_) = tree { String::new() } else { tree.to_string() })
        .collect();
    for (at, tree) in trees.iter().enumerate() {
        for start in [vec!["crate", ":", ":"], ["super", ":", ":"].repeat(depth)] {
            if words[at..].starts_with(&Vec::from_iter(start.iter().map(|word| word.to_string()))) {
                found.extend(first_names(&trees[at + start.len()]));
            }
        }
        if let TokenTree::Group(group) = tree {
            names_at_root(group.stream(), depth, found);
        }
    }
}

fn modules(source: &Path) -> Graph {
    let root = ["lib.rs", "main.rs"]
        .iter()
        .find_map(|name| std::fs::read_to_string(source.join(name)).ok())
        .unwrap();
    let mut uses = Graph::new();
    for file in files(source) {
        let inside = file.strip_prefix(source).unwrap().with_extension("");
        let parts: Vec<_> =
            inside.iter().map(|part| part.to_str().unwrap()).filter(|part| *part != "mod").collect();
        if !["lib", "main", "bin", "tests"].contains(&parts[0]) {
            names_at_root(tokens(&file), parts.len(), uses.entry(parts[0].into()).or_default());
        }
    }
    // A name at the root is a module, or is taken from one by a `use` there, perhaps with a `*`.
    let exports: Vec<_> =
        root.split(';').filter_map(|item| item.rsplit_once("use ")?.1.split_once("::")).collect();
    let has_word = |text: &str, word: &str| {
        text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').any(|own| own == word)
    };
    let defines = |module: &str, name: &str| {
        let text = std::fs::read_to_string(source.join(module).with_extension("rs")).unwrap_or_default();
        text.lines()
            .any(|line| line.starts_with("pub ") && line.split([' ', ':', '<', '(']).nth(2) == Some(name))
    };
    let home = |name: &String| {
        let exporter = exports
            .iter()
            .find(|(module, names)| has_word(names, name) || *names == "*" && defines(module, name));
        [Some(name.as_str()), exporter.map(|(module, _)| *module)]
            .into_iter()
            .flatten()
            .find(|module| uses.contains_key(*module))
            .map(String::from)
    };
    let others = |(module, names): (&String, &BTreeSet<String>)| {
        (module.clone(), names.iter().filter_map(home).filter(|other| other != module).collect())
    };
    uses.iter().map(others).collect()
}

/// What is left when all that uses nothing, or that nothing uses, has been taken away again and again.
fn cycles(mut graph: Graph) -> Graph {
    loop {
        let before = graph.clone();
        graph.retain(|name, uses| !uses.is_empty() && before.values().any(|others| others.contains(name)));
        graph.values_mut().for_each(|uses| uses.retain(|other| before.contains_key(other)));
        if graph == before {
            return graph;
        }
    }
}

#[track_caller]
fn assert_layered(graph: &Graph, layers: &[&[&str]]) {
    let layer = |name: &str| {
        layers
            .iter()
            .position(|group| group.contains(&name))
            .unwrap_or_else(|| panic!("`{name}` has no layer"))
    };
    for (name, uses) in graph {
        let own = layer(name);
        uses.iter()
            .for_each(|other| assert!(layer(other) < own, "`{name}` uses `{other}`, which is not below it"));
    }
}

#[test]
fn no_crate_has_a_cycle_of_modules() {
    for name in CRATES.concat() {
        assert_eq!(cycles(modules(&folder(name).join("src"))), Graph::new(), "in {name}");
    }
}

#[test]
fn imports_go_down_the_layers() {
    assert_layered(&modules(&folder("uxdp").join("src")), MODULES_OF_UXDP);
    let others = Path::new(ROOT)
        .join("crates")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let dependencies = |name: String| {
        let manifest = std::fs::read_to_string(folder(&name).join("Cargo.toml")).unwrap();
        let table =
            manifest.split("\n[").find(|table| table.starts_with("dependencies]")).unwrap_or_default();
        let keys = table
            .lines()
            .filter_map(|line| line.split([' ', '.']).next())
            .filter(|key| key.starts_with("uxdp"));
        (name, keys.map(String::from).collect())
    };
    assert_layered(&others.chain(["uxdp".into()]).map(dependencies).collect(), CRATES);
}

#[test]
fn a_planted_cycle_is_found() {
    let source = tempfile::tempdir().unwrap();
    std::fs::create_dir(source.path().join("b")).unwrap();
    for (name, text) in [
        ("lib.rs", "mod a; mod b; mod c; mod d; pub use a::{One, Two}; pub use c::*;"),
        ("a.rs", "fn f() { super::b::g() }"),
        ("b/mod.rs", "mod inner;"),
        ("b/inner.rs", "use crate::{Three, d::Four};"),
        ("c.rs", "pub struct Three(crate::Two);"),
        ("d.rs", "// crate::a"),
    ] {
        std::fs::write(source.path().join(name), text).unwrap();
    }
    assert_eq!(Vec::from_iter(cycles(modules(source.path())).into_keys()), ["a", "b", "c"]);
}
