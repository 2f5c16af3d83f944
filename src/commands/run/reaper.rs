//! Frees a run's allocation if the run is killed outright, and so cannot.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::{env, io};

use crate::pool::Connect;

/// A shell that waits for our end of its input to close, which only our death does.
pub(super) struct Reaper(Child);

impl Reaper {
    pub(super) fn start(pool: &Connect, allocation: &str) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r line; exec "$0" free "$1""#]);
        shell.arg(env::current_exe()?).arg(allocation);
        shell.env(dxpu_api::MANAGER_VAR, pool.manager.as_deref().unwrap_or_default());
        shell.env(dxpu_api::TOKEN_VAR, pool.token.as_deref().unwrap_or_default());
        // In a group of its own, so that what kills ours spares it.
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        shell.spawn().map(Self)
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
