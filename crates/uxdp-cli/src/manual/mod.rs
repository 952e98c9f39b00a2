//! `--help`, `uxdp completions` and `uxdp man`, all made from the command line's definition.

mod pages;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use crate::commands::Cli;
use pages::{PAGES, Page};

/// The page of the command with these words after `uxdp`.
fn page(words: &str) -> Option<&'static Page> {
    PAGES.iter().find(|page| page.command == words)
}

/// Gives a command and those below it their examples, and hides the flags that they only accept.
fn dress(mut command: Command, words: &str, verifier_log: &clap::Arg) -> Command {
    let Some(page) = page(words) else { return command };
    if page.verifies {
        command = command.arg(verifier_log.clone().hide(false));
    }
    for id in page.ignores {
        command = command.mut_arg(id, |arg| arg.hide(true));
    }
    let examples: String =
        page.examples.iter().map(|(what, line)| format!("\n  # {what}\n  {line}")).collect();
    let note = command.get_after_help().map(|note| format!("{note}\n\n")).unwrap_or_default();
    command.after_long_help(format!("{note}Examples:{examples}")).mut_subcommands(|inner| {
        let words = format!("{words} {}", inner.get_name());
        dress(inner, words.trim_start(), verifier_log)
    })
}

/// The whole command line, as users see it.
pub fn command_line() -> Command {
    let command = Cli::command();
    let verifier_log = command.get_arguments().find(|arg| arg.get_id() == "verifier_log").cloned();
    dress(command, "", &verifier_log.expect("`Cli` has that flag"))
}

pub fn completions(shell: clap_complete::Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command_line(), "uxdp", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

fn render(command: &Command, words: &str, out: &mut dyn Write) -> io::Result<()> {
    let Some(page) = page(words) else { return Ok(()) };
    let man = Man::new(command.clone()).source(concat!("uxdp ", env!("CARGO_PKG_VERSION")));
    man.render_title(out)?;
    man.render_name_section(out)?;
    let mut roff = Roff::new();
    roff.control("SH", ["SYNOPSIS"]);
    for line in command.clone().render_usage().to_string().trim_start_matches("Usage:").lines() {
        roff.text([bold(line.trim())]).control("br", []);
    }
    roff.control("SH", ["DESCRIPTION"]);
    let about = command.get_about().map(|about| format!("{about}."));
    let note = command.get_after_help().map(ToString::to_string);
    for paragraph in about.into_iter().chain(page.details.iter().map(|text| (*text).into())).chain(note) {
        roff.control("PP", []).text([roman(paragraph)]);
    }
    roff.to_writer(out)?;
    man.render_options_section(out)?;
    if command.has_subcommands() {
        man.render_subcommands_section(out)?;
    }

    let mut roff = Roff::new();
    roff.control("SH", ["EXAMPLES"]);
    for (what, line) in page.examples {
        roff.control("TP", []).text([bold(*line)]).text([roman(format!("{what}."))]);
    }
    roff.control("SH", ["EXIT STATUS"]);
    for (status, meaning) in page.statuses {
        roff.control("TP", []).text([bold(*status)]).text([roman(*meaning)]);
    }
    roff.control("SH", ["SEE ALSO"]).text([
        bold(if words.is_empty() { "bpftool" } else { "uxdp" }),
        roman(if words.is_empty() { "(8)" } else { "(1)" }),
        roman(". The tutorial and the manual are in share/doc/uxdp/docs, under /usr or /usr/local."),
    ]);
    roff.to_writer(out)
}

fn write_pages(command: &Command, words: &str, folder: &Path) -> io::Result<()> {
    let name = format!("uxdp {words}").trim_end().replace(' ', "-");
    render(command, words, &mut std::fs::File::create(folder.join(name + ".1"))?)?;
    let mut visible = command.get_subcommands().filter(|inner| !inner.is_hide_set());
    visible.try_for_each(|inner| {
        write_pages(inner, format!("{words} {}", inner.get_name()).trim_start(), folder)
    })
}

pub fn pages(folder: Option<&Path>) -> Result<ExitCode> {
    let mut command = command_line().disable_help_subcommand(true);
    command.build();
    match folder {
        None => render(&command, "", &mut io::stdout())?,
        Some(folder) => std::fs::create_dir_all(folder)
            .and_then(|()| write_pages(&command, "", folder))
            .with_context(|| format!("cannot write to {}", folder.display()))?,
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_parse() {
        let command = command_line();
        for outer in command.get_subcommands().filter(|outer| !outer.is_hide_set()) {
            let inner =
                outer.get_subcommands().map(|inner| format!("{} {}", outer.get_name(), inner.get_name()));
            for words in inner.chain([outer.get_name().into()]) {
                assert!(page(&words).is_some_and(|page| !page.examples.is_empty()), "{words}");
            }
        }
        for (_, line) in PAGES.iter().flat_map(|page| page.examples) {
            let words = line.split(' ').take_while(|word| !["|", ">"].contains(word));
            assert!(command.clone().try_get_matches_from(words).is_ok(), "{line}");
        }
    }

    #[test]
    fn a_flag_that_does_not_apply_is_hidden_but_accepted() {
        let help =
            |name| command_line().try_get_matches_from(["uxdp", name, "--help"]).unwrap_err().to_string();
        assert!(help("check").contains("--verifier-log") && !help("list").contains("--verifier-log"));
        for line in
            ["uxdp list --verifier-log", "uxdp --verifier-log check a.o", "uxdp check a.o --verifier-log"]
        {
            assert!(
                command_line().try_get_matches_from(line.split(' ')).unwrap().get_flag("verifier_log"),
                "{line}"
            );
        }
    }
}
