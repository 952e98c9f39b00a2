//! A program's executable, which may still be on its way.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use uxdp_core::{Error, Relocated, Result, Verified};
use uxdp_maps::Map;
use uxdp_vm::{Executable, HotPath};

/// For how long after its start a compilation is waited for by those who could do without. A small program needs less.
const GRACE: Duration = Duration::from_millis(100);

/// What runs a registry's programs. They can tail-call one another only if it is the same for all.
#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Jit(HotPath),
    Checked,
}

impl Default for Engine {
    fn default() -> Self {
        Self::Jit(HotPath::default())
    }
}

pub struct Compilation {
    /// It has the same program, and is there from the start.
    first: Arc<Executable>,
    outcome: Arc<OnceLock<Result<Arc<Executable>, String>>>,
    began: Instant,
}

impl From<Arc<Executable>> for Compilation {
    fn from(executable: Arc<Executable>) -> Self {
        Self { outcome: Arc::new(Ok(executable.clone()).into()), first: executable, began: Instant::now() }
    }
}

impl Engine {
    /// Compiles a program, with one of `maps` for each of its own.
    pub fn compile(self, program: Verified, maps: Vec<Map>) -> Result<Arc<Executable>> {
        let own = Relocated::clone(&program);
        match self {
            Self::Checked => Executable::checked(own, maps),
            // SAFETY: the source is the compiler, with the verified program.
            #[cfg(feature = "jit")]
            Self::Jit(hot_path) => unsafe {
                Executable::native(
                    own,
                    maps,
                    Box::new(uxdp_jit::Compiler::new(program)),
                    hot_path,
                    Default::default(),
                )
            },
            #[cfg(not(feature = "jit"))]
            Self::Jit(_) => Err(Error::Unsupported("this build has no JIT; enable the `jit` feature".into())),
        }
    }

    /// The same on a thread of its own. A helper or instruction that uxdp lacks is an error at once.
    pub fn compile_in_background(self, program: Verified, maps: Vec<Map>) -> Result<Compilation> {
        let (first, outcome) =
            (Executable::checked(Relocated::clone(&program), maps.clone())?, Arc::new(OnceLock::new()));
        let (shared, thread) = (outcome.clone(), std::thread::Builder::new().name("uxdp-compile".into()));
        let compile = move || shared.set(self.compile(program, maps).map_err(|error| error.to_string()));
        thread.spawn(compile).map_err(Error::system("start a thread"))?;
        Ok(Compilation { first, outcome, began: Instant::now() })
    }
}

impl Compilation {
    pub fn program(&self) -> &Relocated {
        self.first.program()
    }

    /// The executable, once there is one.
    pub fn wait(&self) -> Result<Arc<Executable>, String> {
        self.outcome.wait().clone()
    }

    /// The executable, if there is one by now.
    pub fn get(&self) -> Option<Arc<Executable>> {
        self.outcome.get()?.clone().ok()
    }

    /// Whether it takes so long that the kernel had better run the program meanwhile.
    pub fn is_slow(&self) -> bool {
        while self.outcome.get().is_none() && self.began.elapsed() < GRACE {
            std::thread::sleep(GRACE / 100);
        }
        self.outcome.get().is_none()
    }
}
