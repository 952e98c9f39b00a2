//! Running under a service manager: readiness and the watchdog, by sd_notify.

use std::sync::Arc;

use sd_notify::NotifyState;
use uxdp_control::Instance;

/// Whether a service manager has started this process, rather than a person at a terminal.
pub fn is_managed() -> bool {
    let is_systemds =
        std::env::var("SYSTEMD_EXEC_PID").is_ok_and(|pid| pid == std::process::id().to_string());
    is_systemds || std::env::var_os("NOTIFY_SOCKET").is_some()
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        log::warn!("cannot reach the service manager: {error}");
    }
}

/// Says that the instance is ready, and feeds the watchdog for as long as every worker comes round.
pub fn report_ready(instance: Arc<dyn Instance>) {
    notify(NotifyState::Ready);
    let Some(timeout) = sd_notify::watchdog_enabled() else { return };
    let instance = Arc::downgrade(&instance);
    std::thread::spawn(move || {
        while let Some(dataplanes) = instance.upgrade().map(|instance| instance.dataplanes()) {
            // A worker that has stalled never pauses.
            dataplanes.into_iter().for_each(|dataplane| dataplane.paused(|| ()));
            notify(NotifyState::Watchdog);
            std::thread::sleep(timeout / 3);
        }
    });
}

pub fn report_stopping() {
    notify(NotifyState::Stopping);
}
