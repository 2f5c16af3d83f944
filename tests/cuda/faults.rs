//! Programs, boxes and kernels that die.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::common::{Daemon, Pool, eventually, succeeds};
use crate::{among_programs, run};

#[test]
fn a_program_that_dies_leaves_the_next_all_the_memory_and_none_of_its_data() {
    let script = "ulimit -c 0; ./memory tenant leaves_a_child killed; ./memory tenant";
    let (input, _held_open) = std::io::pipe().unwrap();
    let output = succeeds(run("--executor cpu -- sh -c").arg(script).stdin(input));
    let free: Vec<_> = output.lines().collect();
    assert!(free.len() == 2 && free[0] == free[1], "{output}");
}

#[test]
fn no_fault_endless_kernel_or_pooled_memory_is_left_to_the_next_program() {
    let script =
        "for case in fault leaves_a_kernel_running leaves_pooled_memory leaves_pooled_memory
        do ./kernels $case || exit; done";
    for transport in ["shm", "udp"] {
        succeeds(run(&format!("--executor cuda --transport {transport} -- sh -c")).arg(script));
    }
}

/// Starts a run that copies until it fails, and returns it with the rest of its output.
fn copying(pool: &Pool) -> (Daemon, impl Iterator<Item = String> + use<>) {
    let mut command = among_programs(pool.dxpu(&[]), "-- ./memory until_it_fails");
    let mut program = Daemon::start(command.stdout(Stdio::piped()));
    let mut lines = BufReader::new(program.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "copying");
    assert_eq!(pool.client().allocations().unwrap().len(), 1);
    (program, lines)
}

#[test]
fn a_run_frees_what_it_allocated_even_if_killed_and_a_dead_box_is_a_cuda_error() {
    let pool = Pool::up(&["--hosts", "1", "--boxes", "1", "--transport", "udp"]);
    succeeds(&mut among_programs(pool.dxpu(&[]), "-- ./memory chatter"));
    assert!(pool.client().allocations().unwrap().is_empty());

    let (mut program, mut lines) = copying(&pool);
    program.stop(Signal::SIGKILL);
    assert_eq!(lines.next(), None, "the program is killed too");
    eventually("it is freed", || pool.client().allocations().unwrap().is_empty().then_some(()));

    let (mut program, mut lines) = copying(&pool);
    pool.signal("box0", Signal::SIGKILL);
    assert_eq!(lines.next().unwrap(), "told");
    // It would wait to free the allocation until this patient pool gave the box up.
    program.stop(Signal::SIGKILL);
}
