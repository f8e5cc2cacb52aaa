package rig

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// TerminalSession makes standard input a process's controlling terminal.
func TerminalSession() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setsid: true, Setctty: true, Pdeathsig: syscall.SIGKILL}
}

// Echoes says whether a terminal shows what is typed.
func Echoes(terminal *os.File) bool {
	modes, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
	return err != nil || modes.Lflag&unix.ECHO != 0
}
