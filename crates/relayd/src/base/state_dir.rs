use std::fmt::Display;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use relayd_common::limits::admin::STORED_FILE_BYTES;

use crate::api::storage;
use crate::config::StateOptions;
use crate::{Error, ErrorKind};

/// The wait for another process that is writing to the state directory.
const STATE_LOCK_TIME: Duration = Duration::from_secs(10);

const FORMAT_FILE: &str = "format";
const FORMAT: u32 = 2;
/// In the name of a file that was set aside.
const DAMAGED: &str = ".damaged-";

/// A private directory of files, each either whole or absent whenever the process dies.
///
/// Nothing is written until a file is missing, so a complete directory may be read-only.
#[derive(Clone)]
pub(crate) struct StateDir {
    path: PathBuf,
    /// Whether it is relayd's own, and so has a format file.
    own: bool,
    /// Whether writes are only pretended.
    dry_run: bool,
}

impl StateDir {
    /// The state directory, if there is one.
    pub fn of(options: &StateOptions) -> Result<Option<Self>, Error> {
        options.directory.as_deref().map(|path| Ok(Self::open(path)?.under(options))).transpose()
    }

    /// Writes nothing if the options are only being checked.
    pub fn under(self, options: &StateOptions) -> Self {
        Self { dry_run: options.dry_run, ..self }
    }

    /// Checks the format. The directory need not exist.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path.as_os_str().is_empty() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "the state directory's path is empty; name a directory",
            ));
        }
        let state = Self { path: path.to_owned(), own: true, dry_run: false };
        let problem = match state.read(FORMAT_FILE)?.map(|text| text.trim().parse()) {
            None | Some(Ok(1..=FORMAT)) => return Ok(state),
            Some(Ok(newer)) if newer > FORMAT => format!(
                "says that a newer relayd wrote this directory (format {newer}; this one reads {FORMAT}); \
                 upgrade relayd or use another state directory"
            ),
            Some(_) => format!("is damaged: it should hold the number {FORMAT}; restore it from a backup"),
        };
        Err(storage(format!("{} {problem}", path.join(FORMAT_FILE).display())))
    }

    /// A directory that another program laid out, where only the files asked for are written.
    pub fn foreign(path: &Path) -> Self {
        Self {
            path: if path.as_os_str().is_empty() { ".".into() } else { path.to_owned() },
            own: false,
            dry_run: false,
        }
    }

    /// The foreign directory that holds a file, and the file's name.
    pub fn holding(file: &Path) -> Result<(Self, &str), Error> {
        let parts = file.parent().map(Self::foreign).zip(file.file_name().and_then(|name| name.to_str()));
        parts.ok_or_else(|| Error::new(ErrorKind::Invalid, format!("{file:?} is not the path of a file")))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The names of its files, for messages.
    pub fn names(&self) -> impl Iterator<Item = String> {
        fs::read_dir(&self.path)
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
    }

    /// None only if nothing has that name. A link to a volume that is not mounted is an error.
    pub fn read(&self, name: &str) -> Result<Option<String>, Error> {
        self.read_up_to(name, STORED_FILE_BYTES)
    }

    pub fn read_up_to(&self, name: &str, most: usize) -> Result<Option<String>, Error> {
        let path = self.path.join(name);
        match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            _ => read_text_up_to(&path, most).map(Some),
        }
    }

    /// Reads a secret, or stores what `make` gives if there is none. Never replaces a file.
    pub fn read_or_create(
        &self,
        name: &str,
        make: impl FnOnce() -> Result<String, Error>,
    ) -> Result<String, Error> {
        let path = self.path.join(name);
        if let Some(text) = self.read(name)? {
            if fs::metadata(&path).is_ok_and(|file| file.mode() & 0o004 != 0) {
                tracing::warn!("{} holds a private key but is readable by all; chmod 600 it", path.display());
            }
            return Ok(text);
        }
        if self.dry_run {
            return make();
        }
        let directory = self.lock_for(name)?;
        // Another relay may have made it while this one waited.
        if let Some(text) = self.read(name)? {
            return Ok(text);
        }
        let text = make()?;
        self.write(&directory, name, text.as_bytes()).map_err(|cause| self.unwritable(name, cause))?;
        Ok(text)
    }

    /// Stores `text`, in place of any that was there.
    pub fn replace(&self, name: &str, text: &(impl AsRef<[u8]> + ?Sized)) -> Result<(), Error> {
        if self.dry_run {
            return Ok(());
        }
        self.write(&self.lock_for(name)?, name, text.as_ref()).map_err(|cause| self.unwritable(name, cause))
    }

    /// Puts `next` in the place of `name`, and keeps that as `previous`. It copies nothing, so root can do it to
    /// another user's files without following a link of theirs.
    pub fn promote(&self, next: &str, name: &str, previous: &str) -> Result<(), Error> {
        let directory = self.lock_for(name)?;
        self.remove(previous);
        fs::hard_link(self.path.join(name), self.path.join(previous))
            .and_then(|()| fs::rename(self.path.join(next), self.path.join(name)))
            .and_then(|()| directory.sync_all())
            .map_err(|cause| self.unwritable(name, cause))
    }

    pub fn remove(&self, name: &str) {
        let _ = fs::remove_file(self.path.join(name));
    }

    /// Says that the directory is of this format, after which an earlier relayd leaves it alone.
    pub fn upgrade_format(&self) -> Result<(), Error> {
        let is_current = self.read(FORMAT_FILE)?.is_some_and(|text| text.trim().parse() == Ok(FORMAT));
        if is_current { Ok(()) } else { self.replace(FORMAT_FILE, &format!("{FORMAT}\n")) }
    }

    /// Gives a damaged file, and those with its name and `suffixes`, a name that no other has. Returns its path.
    pub fn set_aside(&self, name: &str, suffixes: &[&str]) -> Option<PathBuf> {
        let aside =
            (1..).map(|number| format!("{name}{DAMAGED}{number}")).find(|it| !self.path.join(it).exists())?;
        let rename = |suffix| {
            fs::rename(self.path.join(format!("{name}{suffix}")), self.path.join(format!("{aside}{suffix}")))
        };
        rename("").ok()?;
        for suffix in suffixes {
            let _ = rename(suffix);
        }
        Some(self.path.join(aside))
    }

    pub fn names_set_aside(&self) -> impl Iterator<Item = String> {
        let is_aside = |name: &String| {
            name.rsplit_once(DAMAGED).is_some_and(|(_, number)| number.parse::<u32>().is_ok())
        };
        self.names().filter(is_aside).map(|name| self.path.join(name).display().to_string())
    }

    /// Keeps other relays out until the result is dropped. None if the directory cannot be written, by them either.
    pub fn occupy(&self) -> Result<Option<File>, Error> {
        let path = self.path.join(".relay.lock");
        let file = File::open(&path).or_else(|_| {
            let directory = self.lock()?;
            let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
            self.hand_over(&directory, &file).map(|()| file)
        });
        match file.as_ref().map(File::try_lock) {
            Ok(Err(TryLockError::WouldBlock)) => Err(storage(format!(
                "another relay is running on the state directory {}; stop it, or give this one its own with state-dir",
                self.path.display()
            ))),
            _ => Ok(file.ok()),
        }
    }

    /// What root writes, as in `relayd rotate`, must be readable by the service.
    fn hand_over(&self, directory: &File, file: &File) -> io::Result<()> {
        let owner = directory.metadata()?;
        if self.own && file.metadata()?.uid() == 0 && owner.uid() != 0 {
            let _ = std::os::unix::fs::fchown(file, Some(owner.uid()), Some(owner.gid()));
        }
        Ok(())
    }

    /// Locks the directory and sees that it has its format file.
    fn lock_for(&self, name: &str) -> Result<File, Error> {
        let directory = self.lock().map_err(|cause| self.unwritable(name, cause))?;
        if self.own && self.read(FORMAT_FILE)?.is_none() {
            self.write(&directory, FORMAT_FILE, format!("{FORMAT}\n").as_bytes())
                .map_err(|cause| self.unwritable(name, cause))?;
        }
        Ok(directory)
    }

    fn unwritable(&self, name: &str, cause: io::Error) -> Error {
        storage(format!(
            "cannot write {}: {cause}; make the {}directory writable for this user, or choose another",
            self.path.join(name).display(),
            if self.own { "state " } else { "" }
        ))
        .because(cause)
    }

    /// The error for a file that does not parse. `loss` is what starting without it would bring.
    pub fn damaged(&self, name: &str, cause: impl Display, loss: &str) -> Error {
        storage(format!(
            "{} is damaged: {cause}; restore it from a backup, or move it away to start with {loss}",
            self.path.join(name).display()
        ))
    }

    /// Makes the directory and keeps other writers out until the result is dropped.
    fn lock(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        // Makes the new directory itself durable. The parent may be one that this user cannot open.
        let _ = File::open(self.path.join("..")).and_then(|parent| parent.sync_all());
        let directory = File::open(&self.path)?;
        let deadline = Instant::now() + STATE_LOCK_TIME;
        // Any other error is a file system without locks, where writes are atomic all the same.
        while let Err(TryLockError::WouldBlock) = directory.try_lock() {
            if Instant::now() > deadline {
                return Err(io::Error::other("another process keeps the directory locked"));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(directory)
    }

    fn write(&self, directory: &File, name: &str, bytes: &[u8]) -> io::Result<()> {
        let draft = self.path.join(format!(".{name}.tmp"));
        // A killed writer may have left one. Making it anew sets the mode and follows no link.
        let _ = fs::remove_file(&draft);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        self.hand_over(directory, &file)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, self.path.join(name))?;
        directory.sync_all()
    }
}

/// Reads a small file without its byte-order mark. Bytes that are not text are left for the parser to refuse.
pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    read_text_up_to(path, STORED_FILE_BYTES)
}

fn read_text_up_to(path: &Path, most: usize) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(most as u64 + 1).read_to_end(&mut bytes));
    let problem = match &read {
        Ok(length) if *length <= most => {
            return Ok(relayd_common::text::decode_lossy(&bytes));
        }
        Ok(_) => format!("it is larger than {most} bytes; check the path"),
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            format!("{cause}; run relayd as its owner, or give it to this user")
        }
        Err(cause) => format!("{cause}; check the path"),
    };
    let error = storage(format!("cannot read {}: {problem}", path.display()));
    Err(read.err().into_iter().fold(error, Error::because))
}
