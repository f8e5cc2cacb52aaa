package rig

import "crypto/rand"

// RandomBytes returns a payload that no other equals.
func RandomBytes(size int) []byte {
	payload := make([]byte, size)
	rand.Read(payload)
	return payload
}
