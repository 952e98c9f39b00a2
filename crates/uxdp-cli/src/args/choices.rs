//! The words that flags choose among, and what each is in the library.

use clap::{Args, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
pub enum Engine {
    /// Native code, verified by the kernel
    Jit,
    /// An interpreter that checks every access, and needs no privileges
    Checked,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Origin {
    /// The object's LLVM IR if it can be used, and otherwise its bytecode
    Auto,
    /// The LLVM IR that `uxdp build` puts in an object
    Ir,
    /// The instructions that the kernel verified
    Bytecode,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum OnExit {
    /// It goes to the host, unfiltered
    Open,
    /// It is dropped, until uxdp is back
    Closed,
    /// The kernel runs the program on it, with the same maps
    Kernel,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ZeroCopy {
    /// Where the driver has it
    Auto,
    /// Always, or fail with the driver's reason
    On,
    /// Never
    Off,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum XdpMode {
    /// The driver's hook where it works, and otherwise the generic one
    Auto,
    /// The driver's hook, or fail with its reason
    #[value(alias = "drv")]
    Native,
    /// The stack's hook, which every driver has
    #[value(alias = "skb")]
    Generic,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum HotPath {
    /// While it measures faster
    Auto,
    /// Always
    On,
    /// Never
    Off,
}

impl From<HotPath> for uxdp::HotPath {
    fn from(hot_path: HotPath) -> Self {
        match hot_path {
            HotPath::Auto => Self::Auto,
            HotPath::On => Self::On,
            HotPath::Off => Self::Off,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Padding {
    /// Those that end at the snap length that the file declares
    Auto,
    /// All of them
    On,
    /// None, so that they are skipped
    Off,
}

#[derive(Args, Clone, Copy)]
pub struct Pad {
    /// Which of a capture's incomplete frames run, with zeros for the missing bytes. Write --pad=MODE, or --pad for on
    #[arg(long, value_name = "MODE", default_value = "auto", default_missing_value = "on", num_args = 0..=1, require_equals = true)]
    pad: Padding,
}

impl From<Pad> for uxdp::Padding {
    fn from(Pad { pad }: Pad) -> Self {
        match pad {
            Padding::Auto => Self::Auto,
            Padding::On => Self::On,
            Padding::Off => Self::Off,
        }
    }
}

impl From<OnExit> for uxdp::OnExit {
    fn from(on_exit: OnExit) -> Self {
        match on_exit {
            OnExit::Open => Self::Open,
            OnExit::Closed => Self::Closed,
            OnExit::Kernel => Self::Kernel,
        }
    }
}

impl From<ZeroCopy> for uxdp::ZeroCopy {
    fn from(zero_copy: ZeroCopy) -> Self {
        match zero_copy {
            ZeroCopy::Auto => Self::Auto,
            ZeroCopy::On => Self::On,
            ZeroCopy::Off => Self::Off,
        }
    }
}

impl From<XdpMode> for uxdp::XdpMode {
    fn from(xdp_mode: XdpMode) -> Self {
        match xdp_mode {
            XdpMode::Auto => Self::Auto,
            XdpMode::Native => Self::Native,
            XdpMode::Generic => Self::Generic,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Polling {
    /// Never sleep
    Busy,
    /// Sleep after a millisecond without frames
    Adaptive,
    /// Sleep whenever there is no frame
    Sleep,
}

impl From<Polling> for uxdp::Polling {
    fn from(polling: Polling) -> Self {
        match polling {
            Polling::Busy => Self::Busy,
            Polling::Adaptive => Self::Adaptive,
            Polling::Sleep => Self::Sleep,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Emit {
    /// The optimised LLVM IR
    LlvmIr,
    /// The assembly
    Asm,
    /// The hot paths and their stages. It needs --train
    Plan,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Cpu {
    /// Any x86-64 processor
    #[value(name = "x86-64", alias = "x86-64-v1")]
    V1 = 1,
    /// With SSE4.2
    #[value(name = "x86-64-v2")]
    V2,
    /// With AVX2
    #[value(name = "x86-64-v3")]
    V3,
    /// With AVX-512
    #[value(name = "x86-64-v4")]
    V4,
    /// The highest of those that this machine has
    Native,
}
