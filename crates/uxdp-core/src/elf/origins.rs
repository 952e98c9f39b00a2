//! Tells whose each map and variable is, so that state follows its object when a chain changes.
//!
//! Names cannot tell that: they gain and lose their labels as objects join and leave.

use std::collections::{BTreeMap, BTreeSet};

use super::ObjectFile;

/// The *origin* of each name: `LABEL:NAME` with its own object's label, or the bare name of a map that is pinned by it.
pub type Origins = BTreeMap<String, String>;

impl ObjectFile {
    /// Those of its maps and variables. `label` is its own, unless it is made of several objects.
    pub fn origins(&self, label: &str) -> Origins {
        let mut origins = Origins::new();
        for (index, (label, file)) in self.members(label).into_iter().enumerate() {
            let names =
                file.maps.iter().map(|spec| &spec.name).chain(file.globals.iter().map(|global| &global.name));
            origins.extend(names.map(|name| {
                let origin =
                    if file.pinned_by_name.contains(name) { name.clone() } else { format!("{label}:{name}") };
                (self.name_in_bundle(index, name), origin)
            }));
        }
        origins
    }
}

/// The earlier name of each new one that has any. That is the name with the same origin. Failing that, it is one of
/// an object that has left, and so perhaps been renamed: the same name, or the only one that differs just by its label.
pub fn earlier_names(old: &Origins, new: &Origins) -> BTreeMap<String, String> {
    fn split(origin: &str) -> (&str, &str) {
        origin.rsplit_once(':').unwrap_or(("", origin))
    }
    /// The names of the objects that `other` lacks, by their names without labels.
    fn unmatched<'a>(all: &'a Origins, other: &Origins) -> BTreeMap<&'a str, Vec<&'a String>> {
        let known = BTreeSet::from_iter(other.values());
        let labels =
            BTreeSet::from_iter(known.iter().map(|origin| split(origin).0).filter(|label| !label.is_empty()));
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (name, origin) in all.iter().filter(|(_, origin)| !known.contains(origin)) {
            // A map that has gained or lost its pinning attribute keeps its name.
            if !labels.contains(split(origin).0) || other.get(name).is_some_and(|origin| origin == name) {
                groups.entry(split(origin).1).or_default().push(name);
            }
        }
        groups
    }
    let by_origin = BTreeMap::from_iter(old.iter().map(|(name, origin)| (origin, name)));
    let mut pairs =
        Vec::from_iter(new.iter().filter_map(|(name, origin)| Some((name, *by_origin.get(origin)?))));
    let gone = unmatched(old, new);
    for (own, names) in unmatched(new, old) {
        match (&names[..], gone.get(own).map_or(&[][..], Vec::as_slice)) {
            ([name], [earlier]) => pairs.push((name, earlier)),
            (_, earlier) => {
                pairs.extend(names.iter().filter(|name| earlier.contains(name)).map(|name| (*name, *name)))
            }
        }
    }
    pairs.into_iter().map(|(name, earlier)| (name.clone(), earlier.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each side is a list of `NAME=ORIGIN`, and the result one of `NAME=EARLIER`.
    fn matched(old: &str, new: &str) -> String {
        let parse = |text: &str| {
            text.split(' ')
                .filter_map(|pair| pair.split_once('='))
                .map(|(a, b)| (a.into(), b.into()))
                .collect()
        };
        Vec::from_iter(earlier_names(&parse(old), &parse(new)).iter().map(|(a, b)| format!("{a}={b}")))
            .join(" ")
    }

    #[test]
    fn state_follows_its_object() {
        for (old, new, expected) in [
            ("m=v1:m", "m=v2:m", "m=m"),
            ("m=a:m b:m=b:m", "m=b:m", "m=b:m"),
            ("m=b:m", "m=a:m b:m=b:m", "b:m=m"),
            ("m=a:m b:m=b:m", "m=b:m a:m=a:m", "a:m=m m=b:m"),
            ("m=a:m b:m=b:m", "m=a:m b2:m=b2:m", "b2:m=b:m m=m"),
            ("m=a:m b:m=b:m", "m=a2:m b2:m=b2:m", "m=m"),
            ("m=a:m n=b:n", "m=b:m n=b:n", "n=n"),
            ("m=a:m n=a:n", "m=m n=a:n", "m=m n=n"),
            ("m=m n=a:n", "m=a:m n=a:n", "m=m n=n"),
        ] {
            assert_eq!(matched(old, new), expected, "from {old} to {new}");
        }
    }
}
