//! Prints the compiler's `tracing` events for the command line and for Python.

use tracing::level_filters::LevelFilter;

/// Prints to standard error the events of the level in `TILERY_LOG` and above: `off`, `error`, `warn` (the default),
/// `info`, `debug` or `trace`. It does nothing in a process that already has a `tracing` subscriber.
pub fn init_logging() {
    let setting = std::env::var("TILERY_LOG").unwrap_or_default();
    let level = if setting.is_empty() { Ok(LevelFilter::WARN) } else { setting.parse() };
    let max_level = *level.as_ref().unwrap_or(&LevelFilter::WARN);
    let subscriber = tracing_subscriber::fmt().with_max_level(max_level).with_writer(std::io::stderr).without_time();
    if let (Ok(()), Err(error)) = (subscriber.try_init(), level) {
        tracing::warn!("TILERY_LOG={setting:?} is ignored: {error}");
    }
}
