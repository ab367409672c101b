//! A file that takes its name only once it is whole, and otherwise vanishes.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Child;

use tempfile::{Builder, TempPath};

/// A draft's name holds nothing of the final name, which may be as long as a name can be.
const PREFIX: &str = ".conv-run-";

pub struct Draft {
    pub file: File,
    name: Option<TempPath>,
    _sweeper: Option<Sweeper>,
}

impl Draft {
    /// The draft has no name, unless the caller or the file system needs one.
    pub fn new(folder: &Path, needs_name: bool) -> io::Result<Draft> {
        if let Some(file) = (!needs_name).then(|| nameless::create(folder)).flatten() {
            return Ok(Draft {
                file,
                name: None,
                _sweeper: None,
            });
        }
        let named = Builder::new()
            .prefix(PREFIX)
            .make_in(folder, |path| File::create_new(path))?;
        let (file, name) = named.into_parts();
        Ok(Draft {
            file,
            _sweeper: Sweeper::start(&name),
            name: Some(name),
        })
    }

    #[cfg(feature = "mpi")]
    pub fn name(&self) -> Option<&Path> {
        self.name.as_deref()
    }

    /// Takes the rights of the file that it will replace.
    pub fn imitate(&self, earlier: &File) -> io::Result<()> {
        #[cfg(unix)]
        return super::access::imitate(&self.file, earlier);
        #[cfg(not(unix))]
        self.file.set_permissions(earlier.metadata()?.permissions())
    }

    /// The contents reach the disk before the name does, so not even a crash leaves a partial file.
    pub fn commit(self, folder: &Path, target: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        let name = match self.name {
            Some(name) => name,
            None => Builder::new()
                .prefix(PREFIX)
                .make_in(folder, |path| nameless::link(&self.file, path))?
                .into_temp_path(),
        };
        name.persist(target)?;
        // The file is in place by now, also where a folder cannot be synced.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod nameless {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    use super::{File, Path, io};

    fn handle(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    /// `None` if the file system has no such files, or `/proc` is not there to name one.
    pub fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666))
            .ok()
            .map(File::from);
        file.filter(|file| Path::new(&handle(file)).exists())
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(
            CWD,
            handle(file),
            CWD,
            name,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }
}

#[cfg(not(target_os = "linux"))]
mod nameless {
    use super::{File, Path, io};

    pub fn create(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A shell that removes a name once this process is gone. A launcher ends ranks with signals that
/// they cannot catch.
struct Sweeper(Child);

impl Sweeper {
    fn start(name: &Path) -> Option<Sweeper> {
        let mut command = std::process::Command::new("/bin/sh");
        // Nothing is ever written to its input, which ends when this process does.
        command
            .args(["-c", r#"trap '' HUP INT TERM; read -r line; rm -f -- "$0""#])
            .arg(name);
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command
            .stdin(std::process::Stdio::piped())
            .spawn()
            .ok()
            .map(Sweeper)
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.0.wait();
    }
}
