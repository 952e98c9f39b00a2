//! Instrumented builds must give the results of the usual ones.

use std::cell::RefCell;

use uxdp::inspect::{Host, count_paths};
use uxdp::{Loaded, Program, Runner};
use uxdp_testkit::needs_root;

use crate::{noise, object};

struct Bench {
    programs: Vec<Program>,
    runner: RefCell<Runner>,
}

impl Host for Bench {
    fn programs(&self) -> Vec<Program> {
        self.programs.clone()
    }

    fn each_runner(&self, visit: &mut dyn FnMut(&mut Runner)) {
        visit(&mut self.runner.borrow_mut());
    }
}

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
        let run = |runner: &mut Runner| {
            Vec::from_iter(
                frames.iter().cloned().map(|mut frame| (runner.try_run(&mut frame).unwrap(), frame)),
            )
        };
        let expected = run(&mut plain.program(program.name()).unwrap().runner_on(0).unwrap());
        let bench = Bench { programs: programs.clone(), runner: program.runner_on(0).unwrap().into() };
        let mut found = Vec::new();
        let wait = || {
            found = run(&mut bench.runner.borrow_mut());
            Ok(())
        };
        let trails = count_paths(&bench, wait).unwrap();
        assert!(found == expected && notes(&plain) == notes(&counted), "`{}`", program.name());

        let mut codes: Vec<_> = trails
            .paths
            .iter()
            .flat_map(|(path, packets)| vec![*path.last().unwrap(); *packets as usize])
            .collect();
        let mut expected: Vec<_> = expected.into_iter().map(|(code, _)| code).collect();
        [&mut codes, &mut expected].into_iter().for_each(|codes| codes.sort());
        assert_eq!(codes, expected, "`{}`", program.name());
    }
}
