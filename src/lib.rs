//! Run unmodified, kernel-verified XDP programs in userspace: on AF_XDP, on DPDK, on a capture, or
//! on packets of your own.
//!
//! ```no_run
//! use uxdp::{Action, Object};
//!
//! let mut object = Object::open("filter.bpf.o")?; // parses only
//! object.set_global("dns_port", 53u16)?;
//! let loaded = object.load()?; // verifies, makes maps, compiles
//!
//! let blocked = loaded.hash_map::<[u8; 4], u8>("blocked")?;
//! blocked.insert(&[192, 0, 2, 7], &1)?;
//!
//! let mut runner = loaded.program("filter")?.runner()?; // one for each thread
//! let mut packet = vec![0; 64];
//! assert_eq!(runner.run(&mut packet), Action::Pass);
//! # Ok::<(), uxdp::Error>(())
//! ```
//!
//! [`Program::attach`] starts workers on a device. Frames that the program redirects to an `XSKMAP`
//! reach your [handlers](Attachment::on_xsk), or your threads' [`Socket`]s and [`UdpSocket`]s.
//! [`compare`] runs a program in the kernel too.
//!
//! [`Engine::Checked`] needs neither privileges nor LLVM, which suits tests:
//!
//! ```
//! use uxdp::{Action, Engine, Object};
//! # let bytes = uxdp_testkit::clang::example("macswap");
//!
//! let loaded = Object::from_bytes(&bytes)?.set_engine(Engine::Checked).load()?;
//! let mut packet = [[1; 6], [2; 6], [0; 6]].concat();
//! assert_eq!(loaded.program("macswap")?.runner()?.run(&mut packet), Action::Tx);
//! assert_eq!(packet, [[2; 6], [1; 6], [0; 6]].concat());
//! # Ok::<(), uxdp::Error>(())
//! ```

// The layers, from the bottom. Each uses only those before it.
mod spec;

mod store;

mod load;

mod attach;

// Their clients.
#[cfg(feature = "tokio")]
mod asynchronous;
pub mod compare;
pub mod maps;
#[cfg(feature = "quinn")]
mod quic;
mod udp;

#[cfg(all(doctest, feature = "af-xdp"))]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(feature = "tokio")]
pub use asynchronous::Async;
pub use attach::{Attachment, Workers};
#[doc(no_inline)]
pub use bytemuck::{Pod, Zeroable};
pub use load::{Loaded, Program, ProgramStats, Runner, Target};
#[cfg(feature = "quinn")]
pub use quic::QuinnSocket;
pub use spec::{Chain, CompileFrom, Engine, Object};
pub use udp::{Datagram, Datagrams, Ecn, UdpSocket};
pub use uxdp_core::{Action, Burst, BurstBuffer, Error, Misfit, Packet, Rejection, Result, Tally};
pub use uxdp_dataplane::{Socket, WorkerHandle};
#[cfg(feature = "af-xdp")]
pub use uxdp_io::AfXdp;
#[cfg(feature = "dpdk")]
pub use uxdp_io::Dpdk;
pub use uxdp_io::{
    Activity, Capture, CaptureWriter, Counters, Device, DropReason, Frames, Needs, OnExit, Padding, Polling,
    Port, PortError, Replay, Stats, Steer, SteerError, XdpMode, ZeroCopy,
};
pub use uxdp_vm::{CompiledFrom, Emit, Fault, HotPath, Optimisation};
