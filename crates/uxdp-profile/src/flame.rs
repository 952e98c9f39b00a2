//! A profile as folded stacks, and as a flame graph.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::io::{self, Write};

use inferno::flamegraph::color::{MultiPalette, Palette};
use inferno::flamegraph::{self, TextTruncateDirection};

use crate::symbols::Symbols;
use crate::unwind::{Location, Stack};
use crate::{Line, Part, Profile};

/// The customary endings of names, which give a flame graph its colours.
const COMPILED: &str = "_[j]";
const INLINED: &str = "_[i]";
const KERNEL: &str = "_[k]";

impl Profile {
    /// Each function of a program is followed by its line, because most of them are inlined in the source.
    fn frames(&self, stack: &Stack, kernel: &LazyCell<Symbols>) -> Vec<String> {
        let part = self.part(stack);
        let mut names = vec![if let Part::Helper(_) = part { Part::Program } else { part }.name().to_owned()];
        for location in &stack.locations {
            match *location {
                Location::Process(address) => names.push(self.space.name(address)),
                Location::Kernel(address) => {
                    names.push(kernel.name(address).unwrap_or("[kernel]".into()) + KERNEL)
                }
                Location::Compiled { image, native } => {
                    for frame in self.native((image, native)).frames.iter() {
                        let mark = if frame.is_helper() { INLINED } else { COMPILED };
                        names.push(format!("{}{mark}", frame.function));
                        let line = frame
                            .line
                            .filter(|_| !frame.is_helper())
                            .map(|line| &self.space.images[image].source.lines[line]);
                        let name = |line: &Line| {
                            format!("{} {}", line.label(), line.text.trim_end_matches([';', '{', ' ']))
                        };
                        names.extend(line.map(|line| name(line).trim_end().to_owned() + COMPILED));
                    }
                }
            }
        }
        names.iter().map(|name| name.replace(';', ",")).collect()
    }

    /// A line for each stack, with its microseconds.
    pub fn folded(&self) -> Vec<String> {
        let (kernel, mut stacks) =
            (LazyCell::new(Symbols::of_kernel as fn() -> _), BTreeMap::<_, f64>::new());
        self.stacks.iter().for_each(|(stack, time)| {
            *stacks.entry(self.frames(stack, &kernel).join(";")).or_default() += time
        });
        stacks.extend((self.unsampled > 0.0).then(|| (Part::Kernel.name().into(), self.unsampled)));
        stacks.into_iter().map(|(stack, time)| format!("{stack} {}", (time / 1e3).ceil() as u64)).collect()
    }

    /// An SVG file. There must be a sample.
    pub fn write_flame_graph(&self, title: String, subtitle: String, out: impl Write) -> io::Result<()> {
        let mut options = flamegraph::Options::default();
        (options.title, options.subtitle, options.count_name) = (title, Some(subtitle), "µs".into());
        (options.deterministic, options.text_truncate_direction) = (true, TextTruncateDirection::Right);
        (options.colors, options.min_width) = (Palette::Multi(MultiPalette::Java), 0.1);
        flamegraph::from_lines(&mut options, self.folded().iter().map(String::as_str), out)
    }
}
