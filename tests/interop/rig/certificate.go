package rig

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"testing"
	"time"
)

// Authority is a private CA that signs through an intermediate, as public ones do.
type Authority struct {
	// Roots trusts this authority alone.
	Roots *x509.CertPool
	// RootFile holds the root, as PEM.
	RootFile string

	t            testing.TB
	intermediate credential
}

type credential struct {
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

// NewAuthority makes a root and an intermediate.
func NewAuthority(t testing.TB) *Authority {
	ca := func(name string) *x509.Certificate {
		return &x509.Certificate{
			Subject:               pkix.Name{CommonName: name},
			IsCA:                  true,
			BasicConstraintsValid: true,
			KeyUsage:              x509.KeyUsageCertSign,
		}
	}
	root := sign(t, ca("interop root"), nil)
	roots := x509.NewCertPool()
	roots.AddCert(root.certificate)
	a := &Authority{Roots: roots, t: t, intermediate: sign(t, ca("interop intermediate"), &root)}
	a.RootFile = a.writePEM("CERTIFICATE", root.certificate.Raw)
	return a
}

// Issue writes the PEM files of a server: its chain and its key.
func (a *Authority) Issue(hostname string) (chainFile, keyFile string) {
	template := &x509.Certificate{
		DNSNames:    []string{hostname},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	leaf := sign(a.t, template, &a.intermediate)
	key, err := x509.MarshalPKCS8PrivateKey(leaf.key)
	Check(a.t, err)
	return a.writePEM("CERTIFICATE", leaf.certificate.Raw, a.intermediate.certificate.Raw), a.writePEM("PRIVATE KEY", key)
}

func (a *Authority) writePEM(kind string, blocks ...[]byte) string {
	var text []byte
	for _, block := range blocks {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: block})...)
	}
	return WriteFile(a.t, string(text))
}

// sign makes a key and its certificate, which is self-signed if there is no issuer.
func sign(t testing.TB, template *x509.Certificate, issuer *credential) credential {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Check(t, err)
	if issuer == nil {
		issuer = &credential{template, key}
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(0, 3, 0)
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.certificate, &key.PublicKey, issuer.key)
	Check(t, err)
	certificate, err := x509.ParseCertificate(der)
	Check(t, err)
	return credential{certificate, key}
}
