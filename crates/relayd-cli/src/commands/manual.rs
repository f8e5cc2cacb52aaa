//! `relayd man`: one page for every command, made from the help.

use std::io::{self, Write};

use clap::Command;
use clap_mangen::Man;

const ENDING: &str = "\
.SH FILES
.TP
/etc/relayd/relayd.toml
The config that \\fBrelayd init\\fR writes and the systemd unit reads. Each option is a key of it.
.TP
/var/lib/relayd
The service's keys, certificate, flows and usage.
.SH EXIT STATUS
0 on success, 2 if an option is wrong, and 1 on any other failure.
.SH SEE ALSO
/usr/share/doc/relayd/README.md
";

pub fn render(command: Command) -> String {
    let mut page = Vec::new();
    // Writing to memory cannot fail.
    let _ = write(command, &mut page);
    String::from_utf8_lossy(&page).into_owned()
}

fn write(command: Command, page: &mut Vec<u8>) -> io::Result<()> {
    let man = Man::new(command.clone()).section("8");
    man.render_title(page)?;
    man.render_name_section(page)?;
    writeln!(page, ".SH SYNOPSIS\n\\fBrelayd\\fR [\\fIOPTIONS\\fR] [\\fICOMMAND\\fR]\n.SH DESCRIPTION")?;
    writeln!(page, "With no command it serves.\n{}", command.get_after_help().cloned().unwrap_or_default())?;
    man.render_options_section(page)?;
    writeln!(page, ".SH COMMANDS")?;
    for subcommand in command.get_subcommands() {
        writeln!(
            page,
            ".SS relayd {}\n{}",
            subcommand.get_name(),
            subcommand.get_about().cloned().unwrap_or_default()
        )?;
        let mut options = Vec::new();
        Man::new(subcommand.clone().disable_help_flag(true)).render_options_section(&mut options)?;
        let options = String::from_utf8_lossy(&options);
        options
            .lines()
            .filter(|line| !line.starts_with(".SH"))
            .try_for_each(|line| writeln!(page, "{line}"))?;
    }
    page.write_all(ENDING.as_bytes())
}
