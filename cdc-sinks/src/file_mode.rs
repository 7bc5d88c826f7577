//! The Unix permissions of the files and folders that a sink creates.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use cdc_core::{Error, Result};

const ALL_PERMISSIONS: u32 = 0o777;
const OWNER_READ_WRITE: u32 = 0o600;
const READ_BITS: u32 = 0o444;
const SET_GROUP_ID: u32 = 0o2000;

/// By default there is no mode, and the umask decides.
///
/// A mode is given at creation, so that nothing is ever more open than that. It is then set again,
/// to restore the bits that the umask took away.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FileMode(Option<u32>);

impl FileMode {
    pub(crate) fn new(mode: u32) -> Result<Self> {
        if mode > ALL_PERMISSIONS || mode & OWNER_READ_WRITE != OWNER_READ_WRITE {
            return Err(Error::fatal(format!("the file mode cannot be 0o{mode:o}")).with_hint(
                "give an octal mode from 0o600 to 0o777, so that the owner can read and write",
            ));
        }
        Ok(Self(Some(mode)))
    }

    pub(crate) fn for_files(self) -> Option<u32> {
        self.0
    }

    /// Whoever may read the files may also search the folder.
    pub(crate) fn for_folders(self) -> Option<u32> {
        self.0.map(|mode| mode | (mode & READ_BITS) >> 2)
    }

    /// Opens a file, and creates it if it is missing. An existing file keeps its permissions.
    pub(crate) fn open(self, options: &mut OpenOptions, path: &Path) -> io::Result<File> {
        let Some(mode) = self.for_files() else { return options.create(true).open(path) };
        match options.mode(mode).clone().create_new(true).open(path) {
            Ok(file) => file.set_permissions(Permissions::from_mode(mode)).map(|()| file),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                options.create(true).open(path)
            }
            Err(error) => Err(error),
        }
    }

    /// Creates the folder of a file, and its missing parents. Existing ones keep their permissions.
    pub(crate) fn create_folder_for(self, path: &Path) -> io::Result<()> {
        let Some(folder) = path.parent().filter(|folder| !folder.exists()) else { return Ok(()) };
        self.create_folder_for(folder)?;
        let created =
            DirBuilder::new().mode(self.for_folders().unwrap_or(ALL_PERMISSIONS)).create(folder);
        match (created, self.for_folders()) {
            (Ok(()), Some(mode)) => {
                // This inherited bit gives new files the parent folder's group.
                let inherited = fs::metadata(folder)?.permissions().mode() & SET_GROUP_ID;
                fs::set_permissions(folder, Permissions::from_mode(mode | inherited))?;
            }
            (Err(error), _) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        sync_name(folder)
    }
}

/// A name survives a power cut only once its folder is synced.
pub(crate) fn sync_name(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}
