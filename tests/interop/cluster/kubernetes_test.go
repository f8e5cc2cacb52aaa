// Package cluster tries the Helm chart on a real Kubernetes. Run it with `cargo xtask cluster-test`.
package cluster

import (
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"relayd/interop/rig"
)

var image = flag.String("image", "", "the archive of relayd's image")

func TestMain(m *testing.M) {
	rig.Main(m)
}

// kubernetes has its control plane on the internet's own host, and three nodes at public addresses.
type kubernetes struct {
	t         *testing.T
	internet  *rig.Host
	directory string
	nodes     map[string]*rig.Host
}

const setUp = `openssl genrsa -out accounts.key 2048
	token=$(openssl rand -hex 16)
	echo "$token,admin,1,system:masters" >tokens.csv
	kubectl config set-cluster test --server https://%[1]v:6443 --certificate-authority pki/apiserver.crt
	kubectl config set-credentials admin --token "$token"
	kubectl config set-context test --cluster test --user admin
	kubectl config use-context test
	printf '.:53 {\n bind %[1]v\n kubernetes cluster.local {\n  kubeconfig kubeconfig test\n }\n}\n' >Corefile
	ln -s %[2]s relayd.tar
	export PODMAN_STORE=$(mktemp -d) && trap 'rm -r "$PODMAN_STORE"' EXIT
	tar -cC /bin busybox | %[3]s import --change 'ENTRYPOINT ["/busybox", "sleep", "inf"]' --change 'USER 65535' - pause:1
	%[3]s save --output pause.tar pause:1`

const volume = `---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: %s}, spec: {storageClassName: local, capacity: {storage: 1Gi},
 accessModes: [ReadWriteOnce], local: {path: /var/lib/volume}, nodeAffinity: {required: {nodeSelectorTerms: [
 {matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [%[1]s]}]}]}}}}
`

const storageClass = `---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, provisioner: kubernetes.io/no-provisioner, volumeBindingMode: WaitForFirstConsumer,
 metadata: {name: local, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}}
`

func inRepository(t *testing.T, path string) string {
	path, err := filepath.Abs(filepath.Join("../../..", path))
	rig.Check(t, err)
	return path
}

func startKubernetes(t *testing.T) *kubernetes {
	k := &kubernetes{t, rig.NewInternet(t), t.TempDir(), map[string]*rig.Host{}}
	k.internet.Resolve("localhost", rig.Loopback)
	k.run(fmt.Sprintf(setUp, rig.HostV4, *image, inRepository(t, "packaging/image/podman")))
	k.start(k.command("exec etcd --data-dir etcd --log-level error --unsafe-no-fsync"))
	k.start(k.command(fmt.Sprint(`exec kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir pki --token-auth-file tokens.csv \
		--service-account-key-file accounts.key --service-account-signing-key-file accounts.key --service-account-issuer test \
		--service-cluster-ip-range 10.96.0.0/24 --kubelet-preferred-address-types InternalIP --advertise-address `, rig.HostV4)))
	k.await("kubectl get --raw /readyz")
	const alone = " --kubeconfig kubeconfig --leader-elect=false --secure-port 0"
	k.start(k.command("exec kube-controller-manager --service-account-private-key-file accounts.key --flex-volume-plugin-dir flex" + alone))
	k.start(k.command("exec kube-scheduler" + alone))
	k.start(k.command("exec coredns"))

	storage := storageClass
	for number := range byte(3) {
		name := fmt.Sprint("node", number)
		k.startNode(name, netip.AddrFrom4([4]byte{203, 0, 113, 21 + number}))
		storage += fmt.Sprintf(volume, name)
	}
	k.run("kubectl apply -f " + rig.WriteFile(t, storage))
	k.await("kubectl wait --for condition=Ready node node0 node1 node2")
	return k
}

func (k *kubernetes) startNode(name string, address netip.Addr) {
	k.nodes[name] = k.internet.AttachAt(address)
	directory := filepath.Join(k.directory, name)
	rig.Check(k.t, os.Mkdir(directory, 0o755))
	cgroup, err := os.MkdirTemp(k.run("findmnt -nft cgroup2 -o TARGET"), "relayd-cluster-")
	rig.Check(k.t, err)
	k.t.Cleanup(func() { k.await("find " + cgroup + " -depth -type d -delete") })
	const enter = `echo $$ >"$0/cgroup.procs" && exec unshare --mount --pid --uts --ipc --cgroup --mount-proc --kill-child "$@"`
	k.start(k.nodes[name].Command("sh", "-c", enter, cgroup, inRepository(k.t, "tests/interop/cluster/node"),
		name, address.String(), rig.HostV4.String(), k.directory+"/kubeconfig", directory))
}

// start runs a server until the end of the test.
func (k *kubernetes) start(command *exec.Cmd) {
	k.t.Cleanup(rig.StartProcess(k.t, command, func() bool { return true }).Kill)
}

func (k *kubernetes) command(script string) *exec.Cmd {
	command := k.internet.Command("sh", "-ec", script)
	command.Dir = k.directory
	command.Env = append(command.Env, "HOME="+k.directory, "KUBECONFIG="+k.directory+"/kubeconfig")
	return command
}

// run returns the standard output of a script.
func (k *kubernetes) run(script string) string {
	k.t.Helper()
	command := k.command(script)
	var complaints strings.Builder
	command.Stderr = &complaints
	printed, err := command.Output()
	if err != nil {
		k.t.Fatalf("%s: %v\n%s%s", script, err, printed, &complaints)
	}
	return strings.TrimSpace(string(printed))
}

// await repeats a script until it succeeds.
func (k *kubernetes) await(script string) {
	k.t.Helper()
	for end := time.Now().Add(3 * rig.Patience); k.command(script).Run() != nil; time.Sleep(time.Second) {
		if time.Now().After(end) {
			k.run(script)
		}
	}
}
