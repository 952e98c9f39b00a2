//! Instrumented builds must give the results of the usual ones.

use std::sync::{Arc, Mutex};

use uxdp::{Device, Loaded, Needs, Polling, Replay};
use uxdp_dataplane::{Config, DataPlane, Scope, count_paths};
use uxdp_testkit::needs_root;

use crate::{noise, object};

fn notes(loaded: &Loaded) -> [u64; 256] {
    loaded.global("notes").unwrap()
}

#[test]
fn loops_callbacks_and_tail_calls_are_counted_and_unchanged() {
    needs_root!();
    let (object, frames) = (object("#include \"control.c\"", &[]), noise(500, 32..300));
    let [plain, counted] = [(); 2].map(|()| object.load().unwrap());
    let programs: Vec<_> = object.programs().map(|name| counted.program(name).unwrap()).collect();
    for program in &programs {
        let mut runner = plain.program(program.name()).unwrap().runner_on(0).unwrap();
        let expected = Vec::from_iter(
            frames.iter().cloned().map(|mut frame| (runner.try_run(&mut frame).unwrap(), frame)),
        );
        let (config, found) =
            (Config { cpus: vec![0], ..Config::default() }, Arc::new(Mutex::new(Vec::new())));
        let (dataplane, seen) =
            (Arc::new(DataPlane::new(config, Scope::All, program.into()).unwrap()), found.clone());
        let replay = Replay::new(crate::frames(&frames), 1).observe(move |packet, _| {
            seen.lock().unwrap().push((packet.code(), packet.to_vec()));
            Ok(())
        });
        let ports = Box::new(replay).open(Needs::new(1, false, Polling::Busy, true)).unwrap();
        let counts = count_paths(
            || vec![dataplane.clone()],
            counted.executables(),
            || dataplane.serve_here(ports).map(drop),
        )
        .unwrap();
        assert!(
            *found.lock().unwrap() == expected && notes(&plain) == notes(&counted),
            "`{}`",
            program.name()
        );

        let mut codes: Vec<_> = counts
            .paths
            .iter()
            .flat_map(|(path, packets)| vec![*path.last().unwrap(); *packets as usize])
            .collect();
        let mut expected: Vec<_> = expected.into_iter().map(|(code, _)| code).collect();
        [&mut codes, &mut expected].into_iter().for_each(|codes| codes.sort());
        assert_eq!(codes, expected, "`{}`", program.name());
    }
}
