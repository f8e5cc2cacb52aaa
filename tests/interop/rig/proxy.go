package rig

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
)

// StartProxy serves CONNECT on the host, at HostV4. The only name that it knows is control.test, and logs each target.
func (h *Host) StartProxy() (variable string, targets *Log) {
	address, targets := netip.AddrPortFrom(HostV4, FreePort()), NewLog(h.t, "the proxy")
	listener, err := h.Listen(address)
	Check(h.t, err)
	server := http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		targets.Logf("%s %s", r.Method, r.Host)
		var far net.Conn
		target, err := netip.ParseAddrPort(strings.Replace(r.Host, "control.test", HostV4.String(), 1))
		if err == nil {
			far, err = h.Dial(target)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, _ := http.NewResponseController(w).Hijack()
		defer near.Close()
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { io.Copy(far, near); far.Close() }()
		io.Copy(near, far)
	})}
	go server.Serve(listener)
	h.t.Cleanup(func() { server.Close() })
	return fmt.Sprint("HTTPS_PROXY=http://", address), targets
}
