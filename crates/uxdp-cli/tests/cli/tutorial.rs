//! The commands of `docs/tutorial.md`, as a reader would paste them.

use std::path::Path;

use uxdp_testkit::{enter_new_mounts, enter_new_network, needs_root, shell};

use crate::{Workspace, binary};

const TUTORIAL: &str = include_str!("../../../../docs/tutorial.md");

/// The contents of the code blocks in this language.
fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    TUTORIAL
        .split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

#[test]
fn the_tutorials_commands_print_what_it_says() {
    needs_root!();
    enter_new_network();
    enter_new_mounts();
    let (workspace, binary) = (Workspace::with(&[]), binary());
    workspace.write("script", String::from_iter(blocks("sh")));
    // The PID namespace ends whatever a failure leaves running.
    let output = shell(&format!(
        "cd {}; PATH={}:$PATH timeout -s KILL 300 unshare --pid --kill-child --mount-proc bash -ex script 2>&1",
        workspace.path("").display(),
        Path::new(&binary).parent().unwrap().display()
    ));
    // An ellipsis stands for what differs between runs.
    for part in blocks("text").flat_map(str::lines).flat_map(|line| line.split('…')) {
        assert!(output.contains(part.trim()), "no `{part}` in:\n{output}");
    }
}
