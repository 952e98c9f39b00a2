//! The two kinds of file from which Linux's `perf` learns of generated code.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapOptions};
use rustix::time::{ClockId, clock_gettime};
use uxdp_vm::Image;
use uxdp_vm::native::symbol;

use crate::compiled::{Compiled, Native};

/// The file's name is easy to guess, so whatever has it is removed, and never opened.
fn create(path: &Path) -> io::Result<File> {
    // The file need not exist.
    _ = std::fs::remove_file(path);
    File::options().read(true).append(true).create_new(true).mode(0o600).open(path)
}

/// `/tmp/perf-PID.map`, which names each stretch of a program, of a subprogram and of an inlined helper.
pub struct PerfMap(File);

fn stretch_name(compiled: &Compiled, native: &Native) -> String {
    let innermost = native
        .frames
        .last()
        .filter(|_| native.frames.len() > 1 || native.frames[0].function != compiled.source.name);
    let parts = [
        Some(&*compiled.source.name),
        native.is_look_ahead.then_some("look-ahead"),
        innermost.map(|frame| &*frame.function),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(":")
}

impl PerfMap {
    /// Where `perf` looks for that of a process.
    pub fn path(process: u32) -> PathBuf {
        format!("/tmp/perf-{process}.map").into()
    }

    /// An empty one.
    pub fn create(process: u32) -> io::Result<Self> {
        create(&Self::path(process)).map(Self)
    }

    /// Appends an image's names.
    pub fn add(&mut self, image: &Image) -> io::Result<()> {
        let (compiled, mut text) = (Compiled::new(image).map_err(io::Error::other)?, Vec::new());
        let named: Vec<_> = compiled
            .natives
            .iter()
            .map(|native| (stretch_name(&compiled, native), native.instruction))
            .collect();
        for stretch in named.chunk_by(|one, next| one.0 == next.0) {
            let ((name, first), size) =
                (&stretch[0], stretch.iter().map(|(_, instruction)| instruction.len()).sum::<usize>());
            writeln!(text, "{:x} {size:x} {name}", compiled.address + first.ip())?;
        }
        self.0.write_all(&text)
    }
}

/// `jit-PID.dump`, with this process's code and its lines, for `perf inject --jit`.
pub struct JitDump {
    file: File,
    functions: u64,
    /// `perf record` finds the file by this.
    _mark: Mmap,
}

const MAGIC: u32 = 0x4a69_5444;
const VERSION: u32 = 1;
const HEADER_SIZE: u32 = 40;
const CODE_LOAD: u32 = 0;
const DEBUG_INFO: u32 = 2;

/// By the clock of `perf record -k mono`.
fn timestamp() -> [u8; 8] {
    let time = clock_gettime(ClockId::Monotonic);
    (time.tv_sec * 1_000_000_000 + time.tv_nsec).to_ne_bytes()
}

fn record(kind: u32, body: &[&[u8]]) -> Vec<u8> {
    let mut body = body.concat();
    body.resize(body.len().next_multiple_of(8), 0);
    [[kind, 16 + body.len() as u32].map(u32::to_ne_bytes).as_flattened(), &timestamp(), &body].concat()
}

fn line_table(compiled: &Compiled, natives: &[Native], end: u64) -> Vec<Vec<u8>> {
    let mut rows: Vec<_> =
        natives.iter().filter_map(|native| Some((native.instruction.ip(), native.place()?.0))).collect();
    rows.dedup_by_key(|(_, line)| *line);
    // A table ends where its last row begins.
    rows.extend(rows.last().map(|(_, line)| (end, *line)));
    let row = |(offset, line): (u64, usize)| {
        let (line, address) = (&compiled.source.lines[line], compiled.address + offset);
        let file = line.file.as_ref().unwrap_or(&compiled.source.name);
        [&address.to_ne_bytes(), [line.number, 0].map(u32::to_ne_bytes).as_flattened(), file.as_bytes(), &[0]]
            .concat()
    };
    rows.into_iter().map(row).collect()
}

impl JitDump {
    /// That of this process, in a folder.
    pub fn path(folder: &Path) -> PathBuf {
        folder.join(format!("jit-{}.dump", std::process::id()))
    }

    /// One without code.
    pub fn create(folder: &Path) -> io::Result<Self> {
        let mut file = create(&Self::path(folder))?;
        let words = [MAGIC, VERSION, HEADER_SIZE, object::elf::EM_X86_64.into(), 0, std::process::id()];
        file.write_all(&[words.map(u32::to_ne_bytes).as_flattened(), &timestamp(), &[0; 8]].concat())?;
        // SAFETY: nothing reads the mapping.
        let mark = unsafe { MmapOptions::new().map_exec(&file) }?;
        Ok(Self { file, functions: 0, _mark: mark })
    }

    /// Appends an image's functions.
    pub fn add(&mut self, image: &Image) -> io::Result<()> {
        let (compiled, mut bytes) = (Compiled::new(image).map_err(io::Error::other)?, Vec::new());
        for (function, range) in &compiled.functions {
            let place = |offset| compiled.natives.partition_point(|native| native.instruction.ip() < offset);
            let (natives, address) =
                (&compiled.natives[place(range.start)..place(range.end)], compiled.address + range.start);
            let rows = line_table(&compiled, natives, range.end);
            if !rows.is_empty() {
                bytes.extend(record(
                    DEBUG_INFO,
                    &[[address, rows.len() as u64].map(u64::to_ne_bytes).as_flattened(), &rows.concat()],
                ));
            }
            let outermost = natives
                .iter()
                .find_map(|native| native.frames.first())
                .map_or(function, |frame| &frame.function);
            let name = match function.as_str() {
                symbol::BURST | symbol::ENTRY => compiled.source.name.clone(),
                symbol::BUCKET_PREFETCH => format!("{}:look-ahead", compiled.source.name),
                symbol::ENTRY_PREFETCH => format!("{}:look-ahead:follow", compiled.source.name),
                symbol::STAGED | symbol::PIPELINED | symbol::LAST_STAGE => {
                    format!("{}:hot-path", compiled.source.name)
                }
                stage if stage.starts_with(symbol::STAGE) => {
                    format!("{}:hot-path:look-ahead", compiled.source.name)
                }
                _ => format!("{}:{outermost}", compiled.source.name),
            };
            self.functions += 1;
            let ids =
                [std::process::id(), rustix::thread::gettid().as_raw_pid() as u32].map(u32::to_ne_bytes);
            let numbers = [address, address, range.end - range.start, self.functions].map(u64::to_ne_bytes);
            let code = compiled.text.get(range.start as usize..range.end as usize).unwrap_or_default();
            // The code must be the record's last bytes, so the padding goes after the name.
            let mut name = name.into_bytes();
            name.resize((name.len() + 1 + code.len()).next_multiple_of(8) - code.len(), 0);
            bytes.extend(record(CODE_LOAD, &[ids.as_flattened(), numbers.as_flattened(), &name, code]));
        }
        self.file.write_all(&bytes)
    }
}
