//! What the kernel says about its maps, programs and types.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use uxdp_core::btf::Btf;
use uxdp_core::insn::Insn;
use uxdp_core::kernel::sys::{self, address};
use uxdp_core::kernel::{KernelBtf, KernelMap, KernelProgram, XdpLink};
use uxdp_core::{LoadError, MapSpec, Relocated, Shape};
use uxdp_io::Netlink;
use uxdp_maps::{MapDef, MapKind, MapStore, flags};

/// `struct bpf_map_info`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MapInfo {
    kind: u32,
    id: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    flags: u32,
    name: [u8; 16],
    ifindex: u32,
    unused: [u32; 5],
    btf_id: u32,
    key_type: u32,
    value_type: u32,
    kernel_btf_id: u32,
    extra: u64,
}

/// The start of `struct bpf_prog_info`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ProgramInfo {
    kind: u32,
    id_and_tag: [u32; 3],
    native_size: u32,
    size: u32,
    native: u64,
    instructions: u64,
    load_time_and_user: [u32; 3],
    map_count: u32,
    maps: u64,
    name: [u8; 16],
    ifindex: u32,
    flags: u32,
}

/// A kernel object's name.
pub fn name(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}

/// The id of a map, program or link. Each of the three has ids of its own.
pub fn id(fd: impl AsFd) -> io::Result<u32> {
    sys::info::<[u32; 2]>(fd).map(|[_, id]| id)
}

fn id_if(fd: BorrowedFd<'_>, kind: &str) -> Option<u32> {
    let target = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())).ok()?;
    (target.to_str()?.strip_prefix("anon_inode:") == Some(kind)).then(|| id(fd).ok())?
}

/// Keeps a map alive for as long as a program lives.
pub fn bind_map(program: impl AsFd, map: impl AsFd) -> io::Result<()> {
    // SAFETY: the attribute is two descriptors.
    unsafe { sys::bpf(sys::PROG_BIND_MAP, &mut [program.as_fd().as_raw_fd(), map.as_fd().as_raw_fd()]) }
        .map(drop)
}

/// The id, if the descriptor is a program's.
pub fn program_id(fd: impl AsFd) -> Option<u32> {
    id_if(fd.as_fd(), "bpf-prog")
}

/// The id, if the descriptor is a map's.
pub fn map_id(fd: impl AsFd) -> Option<u32> {
    id_if(fd.as_fd(), "bpf-map")
}

/// Whether an object still exists. Asking does not keep it alive.
pub fn exists(command: u32, id: u32) -> bool {
    sys::next_id(command, id - 1)
        .map_or_else(|error| error.kind() != io::ErrorKind::NotFound, |next| next == id)
}

/// Puts `new` in the place of `old` on an interface of the calling thread's namespace, with no gap, or takes `old` off.
/// A link that holds `old` goes on to hold `new`, and lives as long as it would have.
pub fn swap_program(
    netlink: &Netlink,
    index: u32,
    is_generic: bool,
    old: BorrowedFd<'_>,
    new: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let Err(refusal) = netlink.swap_program(index, is_generic, [Some(old), new]) else { return Ok(()) };
    XdpLink::find(id(old)?, index).ok_or(refusal)?.swap(old, new)
}

/// Loads a program with its own types, as it runs on a device that has no receive metadata.
pub fn load(program: &Relocated, maps: &[impl AsFd]) -> Result<KernelProgram, LoadError> {
    KernelProgram::load(&program.clone().unbound(), maps, KernelBtf::load(program.btf.as_deref()).as_ref())
}

/// A program's instructions, as the verifier has rewritten them.
pub fn instructions(program: impl AsFd) -> io::Result<Vec<Insn>> {
    let size = sys::info::<ProgramInfo>(&program)?.size;
    let mut insns = vec![Insn::default(); size as usize / size_of::<Insn>()];
    let mut info = ProgramInfo { size, instructions: address(&raw mut *insns), ..Zeroable::zeroed() };
    // SAFETY: the only array has the size given.
    unsafe { sys::fill_info(&program, bytemuck::bytes_of_mut(&mut info)) }?;
    match info.instructions {
        0 => Err(io::Error::other(
            "the kernel hides its instructions; set kernel.kptr_restrict to 1, or net.core.bpf_jit_harden below 2",
        )),
        _ => Ok(insns),
    }
}

pub fn is_bound_to_device(program: BorrowedFd<'_>) -> bool {
    sys::info::<ProgramInfo>(program).is_ok_and(|info| info.ifindex != 0)
}

pub fn is_xdp(id: u32) -> bool {
    sys::open_by_id(sys::PROG_GET_FD_BY_ID, id)
        .and_then(sys::info::<u32>)
        .is_ok_and(|kind| kind == sys::PROG_TYPE_XDP)
}

/// The id of the program in a slot's value, if it has one.
pub fn program_in(kind: MapKind, value: &[u8]) -> Option<u32> {
    let word = if kind == MapKind::ProgArray { Some(0) } else { kind.holds_destinations().then_some(1) };
    value.as_chunks().0.get(word?).copied().map(u32::from_ne_bytes).filter(|id| *id != 0)
}

pub fn read_btf(fd: impl AsFd) -> io::Result<Btf> {
    // The address of the bytes, then their number.
    let [_, size]: [u64; 2] = sys::info(&fd)?;
    let mut bytes = vec![0u8; size as u32 as usize];
    let mut info = [address(&raw mut *bytes), bytes.len() as u64];
    // SAFETY: the buffer has the size given.
    unsafe { sys::fill_info(&fd, bytemuck::bytes_of_mut(&mut info)) }?;
    Btf::parse(&bytes).map_err(io::Error::other)
}

/// A program's name, and the ids of its maps.
pub fn program_maps(id: u32) -> io::Result<(String, Vec<u32>)> {
    let fd = sys::open_by_id(sys::PROG_GET_FD_BY_ID, id)?;
    let mut maps = vec![0u32; sys::info::<ProgramInfo>(&fd)?.map_count as usize];
    let mut info =
        ProgramInfo { map_count: maps.len() as u32, maps: address(&raw mut *maps), ..Zeroable::zeroed() };
    // SAFETY: the only array has the length given.
    unsafe { sys::fill_info(&fd, bytemuck::bytes_of_mut(&mut info)) }?;
    Ok((name(&info.name), maps))
}

fn map_info(id: u32) -> io::Result<MapInfo> {
    sys::info(sys::open_by_id(sys::MAP_GET_FD_BY_ID, id)?)
}

pub fn map_name(id: u32) -> String {
    map_info(id).map(|info| name(&info.name)).unwrap_or_default()
}

/// Whether a map's values may name maps or programs.
pub fn has_slots(map: impl AsFd) -> bool {
    let kind = sys::info::<u32>(map).ok().and_then(MapKind::from_number);
    kind.is_some_and(|kind| kind.is_fd_map() && !matches!(kind, MapKind::XskMap | MapKind::PerfEventArray))
}

/// The ids in the slots of a map, if it is of such a kind.
fn ids_in(
    id: u32,
    is_wanted: fn(MapKind) -> bool,
    read: fn(MapKind, &[u8]) -> Option<u32>,
) -> Option<Vec<u32>> {
    let info = map_info(id).ok()?;
    let kind = MapKind::from_number(info.kind).filter(|kind| is_wanted(*kind))?;
    let (map, mut found) =
        (KernelMap::by_id(id, MapDef::new(kind, info.key_size, info.value_size, 0)).ok()?, Vec::new());
    map.entries(&mut |_, value| found.extend(read(kind, value))).ok()?;
    Some(found)
}

/// The ids of a map's inner maps, if it is a map of maps.
pub fn inner_maps(id: u32) -> Option<Vec<u32>> {
    ids_in(id, MapKind::holds_maps, |_, value| Some(bytemuck::pod_read_unaligned(value)))
}

/// The ids of the programs that a map holds.
pub fn programs_in(id: u32) -> Vec<u32> {
    use MapKind::*;
    ids_in(id, |kind| matches!(kind, ProgArray | DevMap | DevMapHash | CpuMap), program_in)
        .unwrap_or_default()
}

/// A link by which one program replaces or traces a function of another.
#[derive(Clone, Copy)]
pub struct TracingLink {
    pub program: u32,
    /// The other program. For a function of the kernel it is the id of some BTF instead.
    pub target: u32,
    /// The function's type.
    pub function: u32,
}

pub fn tracing_links() -> Vec<TracingLink> {
    const TRACING: u32 = 2;
    let read = |id| {
        let [kind, _, program, _, _, target, function] =
            sys::info(sys::open_by_id(sys::LINK_GET_FD_BY_ID, id).ok()?).ok()?;
        (TRACING == kind).then_some(TracingLink { program, target, function })
    };
    sys::ids(sys::LINK_GET_NEXT_ID).filter_map(read).collect()
}

/// A kernel's map in uxdp's terms.
#[derive(Clone)]
pub struct Description {
    pub id: u32,
    pub name: String,
    pub shape: Shape,
    pub btf: Option<Arc<Btf>>,
    pub is_frozen: bool,
}

impl Description {
    /// The error says why uxdp can have no such map.
    pub fn of(id: u32) -> Result<Self, String> {
        let unreadable = |error: io::Error| format!("map {id} cannot be read: {error}");
        let fd = sys::open_by_id(sys::MAP_GET_FD_BY_ID, id).map_err(unreadable)?;
        let info: MapInfo = sys::info(&fd).map_err(unreadable)?;
        let (name, read_types) =
            (name(&info.name), || read_btf(sys::open_by_id(sys::BTF_GET_FD_BY_ID, info.btf_id)?));
        let refused = |why: String| format!("map `{name}`: {why}");
        let kind = MapKind::from_number(info.kind).filter(|_| info.ifindex == 0);
        let kind = kind
            .ok_or_else(|| refused(format!("uxdp has no map of type {}, or none on a device", info.kind)))?;
        // The kernel adds this flag to a map of devices by itself.
        let flags = if kind.holds_destinations() { info.flags & !flags::RDONLY_PROG } else { info.flags };
        let mut def = MapDef::new(kind, info.key_size, info.value_size, info.max_entries).with_flags(flags);
        def.extra = info.extra as u32;
        let btf = (info.btf_id != 0).then(read_types).transpose().map_err(unreadable)?.map(Arc::new);
        if let Some(btf) = btf.as_ref().filter(|_| !kind.is_fd_map()) {
            MapSpec::find_special_fields(btf.get(info.value_type), &mut def).map_err(refused)?;
        }
        def.validate().map_err(|why| refused(why.to_string()))?;
        let facts =
            std::fs::read_to_string(format!("/proc/self/fdinfo/{}", fd.as_raw_fd())).map_err(unreadable)?;
        let shape = Shape { def, key_type: info.key_type, value_type: info.value_type };
        Ok(Self { id, name, shape, btf, is_frozen: facts.lines().any(|line| line == "frozen:\t1") })
    }

    /// Whether neither programs nor control planes can change it any more.
    pub fn is_constant(&self) -> bool {
        self.is_frozen && self.shape.def.flags & flags::RDONLY_PROG != 0
    }

    /// The keys and values of a map whose entries name other objects.
    pub fn slots(&self) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
        uxdp_control::state::sorted_entries(&self.open()?, false)
    }

    pub fn open(&self) -> io::Result<KernelMap> {
        KernelMap::by_id(self.id, self.shape.def)
    }
}
