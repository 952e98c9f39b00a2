//! Which functions are XDP programs.
//!
//! Older loaders took any section name, so a program counts as XDP unless its context type or its
//! section says otherwise.

use std::collections::HashMap;

use super::{ObjectFile, Skipped};
use crate::btf::Kind;
use crate::{AttachType, Hook};

/// The section names, up to the first `/` or `.`, of the other program types.
const OTHER_TYPES: &str = "action cgroup cgroup_skb classifier fentry fexit flow_dissector fmod_ret freplace fsession iter \
    kprobe kretprobe kretsyscall ksyscall lirc_mode2 lsm lsm_cgroup lwt_in lwt_out lwt_seg6local lwt_xmit netfilter netkit \
    perf_event raw_tp raw_tracepoint sk_lookup sk_msg sk_reuseport sk_skb socket sockops struct_ops syscall tc tcx tp tp_btf \
    tracepoint uprobe uretprobe usdt";

impl ObjectFile {
    pub(super) fn find_programs(&mut self) {
        let types = self.btf.iter().flat_map(|btf| btf.types()).filter(|ty| ty.kind() == Kind::Function);
        let contexts: HashMap<_, _> = types
            .filter_map(|function| {
                let pointer = function.parameters().next()?.resolved();
                Some((function.name(), pointer.target().resolved().name()))
                    .filter(|_| pointer.kind() == Kind::Pointer)
            })
            .collect();
        let functions = || {
            self.elf
                .functions
                .iter()
                .map(|(place, symbol)| (*place, &self.elf.symbols[*symbol], &self.elf.sections[place.0].name))
        };
        let only_text = functions().all(|(.., section)| section.starts_with(".text"));
        for (place, symbol, section) in functions()
            .filter(|(_, symbol, section)| symbol.global && (only_text || !section.starts_with(".text")))
        {
            let words: Vec<&str> = section.trim_start_matches('?').split(['/', '.']).collect();
            let is_xdp = match contexts.get(symbol.name.as_str()) {
                _ if words[0] == "xdp" => true,
                _ if OTHER_TYPES.split(' ').any(|other| other == words[0]) => false,
                context => context.is_none_or(|context| matches!(*context, "xdp_md" | "")),
            };
            let hook = match words[..] {
                ["xdp_devmap", ..] | ["xdp", .., "devmap"] => Hook::DevMap,
                ["xdp_cpumap", ..] | ["xdp", .., "cpumap"] => Hook::CpuMap,
                _ => Hook::Interface,
            };
            if is_xdp {
                self.programs.push((
                    symbol.name.clone(),
                    place,
                    AttachType { hook, fragments: words.starts_with(&["xdp", "frags"]) },
                ));
            } else {
                self.other_programs.push((symbol.name.clone(), place));
                self.skipped_programs.push(Skipped {
                    name: symbol.name.clone(),
                    reason: format!("not XDP (section {section})"),
                });
            }
        }
    }
}
