package interop

import (
	"crypto/ed25519"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"relayd/interop/rig"
	"tailscale.com/tailcfg"
	"tailscale.com/tka"
	"tailscale.com/types/key"
	"tailscale.com/types/tkatype"
)

// lock is a tailnet's key authority, and the one key that it trusts.
type lock struct {
	*tka.Authority
	t      *testing.T
	signer key.NLPrivate
}

func newLock(t *testing.T) lock {
	signer := key.NewNLPrivate()
	state := tka.CreateStateForTest(tka.Key{Kind: tka.Key25519, Public: signer.Public().Verifier(), Votes: 1})
	authority, _, err := tka.Create(tka.ChonkMem(), state, signer)
	rig.Check(t, err)
	return lock{authority, t, signer}
}

func (l lock) sign(signature tka.NodeKeySignature) tkatype.MarshaledSignature {
	var err error
	signature.KeyID = l.signer.KeyID()
	signature.Signature, err = l.signer.SignNKS(signature.SigHash())
	rig.Check(l.t, err)
	return signature.Serialize()
}

// wrap is `tailscale lock sign AUTH_KEY`.
func (l lock) wrap(authKey string) string {
	public, private, err := ed25519.GenerateKey(nil)
	rig.Check(l.t, err)
	credential := l.sign(tka.NodeKeySignature{SigKind: tka.SigCredential, WrappingPubkey: public})
	encode := base64.RawStdEncoding.EncodeToString
	return fmt.Sprintf("%s--TL%s-%s", authKey, encode(credential), encode(private))
}

// renew expires the relay's key, and asks it to carry its signature over to the next one.
func (l lock) renew(m member) *tailcfg.Node {
	m.onRegister(func(request *tailcfg.RegisterRequest) (response tailcfg.RegisterResponse) {
		if request.NodeKey == m.node.Key || request.NodeKeySignature == nil {
			response.NodeKeySignature = m.node.KeySignature
		}
		return response
	})
	m.expire()
	node := m.awaitNewKey()
	rig.Check(l.t, l.NodeKeyAuthorized(node.Key, node.KeySignature))
	return node
}

func TestASignedAuthKey(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		lock := newLock(t)
		wrapped := lock.wrap(authKey)
		control := rig.StartMockControl(t)
		relay := control.NewRelay(driver, wrapped, rig.Flags{"log-level": {"trace"}})
		relay.Start()
		node := control.AwaitRelay()
		rig.Equal(t, "the auth key that control got", control.State().Registrations[0].Auth.AuthKey, authKey)
		rig.Check(t, lock.NodeKeyAuthorized(node.Key, node.KeySignature))
		_, _, credential, private := tka.DecodeWrappedAuthkey(wrapped, t.Logf)
		stock, err := tka.SignByCredential(private, credential, node.Key)
		rig.Check(t, err)
		rig.Equal(t, "the signature", fmt.Sprintf("%x", node.KeySignature), fmt.Sprintf("%x", stock))

		lock.renew(member{control: control, relay: relay, node: node})
		checkSecret(t, relay.Log.String(), wrapped)
		checkSecret(t, relay.Log.String(), authKey)
	})
}

func TestADamagedSignedAuthKeyIsNotSent(t *testing.T) {
	t.Parallel()
	control, wrapped := rig.StartMockControl(t), newLock(t).wrap(authKey)
	command := rig.Command(rig.Native(), "--control-url", control.URL, "--state-dir", t.TempDir())
	command.Env = append(command.Env, "TS_AUTHKEY="+wrapped[:len(wrapped)-10])
	output, err := command.CombinedOutput()
	if err == nil {
		t.Error("relayd started")
	}
	rig.Contains(t, "the error", string(output), "after --TL, is damaged")
	checkSecret(t, string(output), wrapped[:len(wrapped)-10])
	rig.Equal(t, "registrations", len(control.State().Registrations), 0)
}

func TestANodeThatWasSignedByHandKeepsItsSignature(t *testing.T) {
	t.Parallel()
	lock, m := newLock(t), startMember(t, "epoll", authKey)
	m.control.Send(&tailcfg.MapResponse{TKAInfo: &tailcfg.TKAInfo{Head: lock.Head().String()}})
	lockKey := m.control.State().Registrations[0].NLKey
	awaitProblem(m.relay, fmt.Sprint("tailscale lock sign ", m.node.Key, " ", lockKey.CLIString()))

	nodeKey, err := m.node.Key.MarshalBinary()
	rig.Check(t, err)
	m.node.KeySignature = lock.sign(tka.NodeKeySignature{SigKind: tka.SigDirect, Pubkey: nodeKey, WrappingPubkey: lockKey.Verifier()})
	m.control.ChangeRelay(func(node *tailcfg.Node) { node.KeySignature = m.node.KeySignature })
	m.relay.AwaitTailnet("the problem to clear", isWell)

	// Clients read a chain of at most 16 signatures.
	for range 18 {
		m.relay.Restart()
		m.relay.AwaitTailnet("the relay to connect", isWell)
		m.node = lock.renew(m)
	}
}

func TestAReplyThatAsksForASignatureIsNoSuccess(t *testing.T) {
	rig.EachDriver(t, func(t *testing.T, driver rig.Driver) {
		control, old := rig.StartMockControl(t), newLock(t).sign(tka.NodeKeySignature{SigKind: tka.SigDirect})
		relay := control.NewRelay(driver, authKey, nil)
		control.Change(func(s *rig.MockState) {
			s.Register = func(*tailcfg.RegisterRequest) tailcfg.RegisterResponse {
				return tailcfg.RegisterResponse{NodeKeySignature: old}
			}
		})
		relay.Start()
		rig.Equal(t, "state", awaitProblem(relay, "tailnet lock signature").State, "rejected")
		rig.Equal(t, "map requests", len(control.State().MapRequests), 0)
		rig.Equal(t, "connected", strings.Contains(relay.Log.String(), "connected to"), false)
	})
}
