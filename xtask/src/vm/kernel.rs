//! A Debian cloud kernel, unpacked and never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::directory::{make_directory, make_empty_directory};
use crate::workspace::{self, Result, output};

/// Debian 12's own 6.1, and the 6.12 of Debian 13.
pub const META_PACKAGES: [&str; 2] = ["linux-image-cloud-amd64", "linux-image-6.12-cloud-amd64"];

pub enum Source<'a> {
    /// What apt offers under this name.
    Apt(&'a str),
    Files(&'a [PathBuf]),
}

pub struct Kernel {
    pub image: PathBuf,
    root: PathBuf,
    version: String,
}

impl Kernel {
    /// What comes from apt is unpacked only once.
    pub fn unpack(directory: &Path, source: Source<'_>) -> Result<Self> {
        let root = directory.join(if let Source::Apt(name) = source { name } else { "given-kernel" });
        let complete = root.join("complete");
        if matches!(source, Source::Files(_)) || !complete.exists() {
            make_empty_directory(&root)?;
            let packages = match source {
                Source::Apt(name) => download(name, &root.join("packages"))?,
                Source::Files(files) => files.into(),
            };
            for package in packages {
                workspace::run(Command::new("dpkg-deb").arg("-x").args([&package, &root]))?;
            }
        }
        let version = (entries(&root.join("boot"))?.iter())
            .find_map(|path| Some(path.file_name()?.to_str()?.strip_prefix("vmlinuz-")?.to_owned()))
            .ok_or("the kernel's packages hold no boot/vmlinuz")?;
        let image = root.join(format!("boot/vmlinuz-{version}"));
        let modules_root = if root.join("lib/modules").exists() { root } else { root.join("usr") };
        if !complete.exists() {
            workspace::run(Command::new("/sbin/depmod").arg("-b").arg(&modules_root).arg(&version))?;
            fs::write(&complete, "")
                .map_err(|error| format!("cannot write {}: {error}", complete.display()))?;
        }
        Ok(Self { image, root: modules_root, version })
    }

    /// The files to load for these modules or ciphers, in order. What is built in has none.
    pub fn modules(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for name in names {
            let mut modprobe = Command::new("/sbin/modprobe");
            modprobe
                .args(["-C", "/dev/null", "-q", "--show-depends", "-S", &self.version, "-d"])
                .arg(&self.root);
            // Kernels differ in which parts of a cipher are modules. A test fails if one is missing.
            let steps = output(modprobe.arg(name)).unwrap_or_default();
            for file in steps.lines().filter_map(|step| step.strip_prefix("insmod ")) {
                let file = PathBuf::from(file.trim_end());
                if !files.contains(&file) {
                    files.push(file);
                }
            }
        }
        Ok(files)
    }
}

fn download(meta_package: &str, directory: &Path) -> Result<Vec<PathBuf>> {
    let advice = |cause| format!("{cause}; run `apt-get update` on Debian, or name a package with --kernel");
    let depends = output(Command::new("apt-cache").env("LC_ALL", "C").args(["depends", meta_package]));
    let depends = depends.map_err(advice)?;
    let package = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
    let package = package.ok_or_else(|| advice(format!("apt does not know {meta_package}")))?;
    make_directory(directory)?;
    workspace::run(Command::new("apt-get").current_dir(directory).args(["download", package]))
        .map_err(advice)?;
    entries(directory)
}

fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.map_err(|error| format!("cannot list {}: {error}", directory.display()))
}
