#!/bin/busybox sh
# The first process of a guest. Debian's programs and the kernel's modules come over 9p.
/bin/busybox --install -s /bin
export PATH=/opt/dxpu:/usr/sbin:/usr/bin:/bin HOME=/root

fail() {
    echo "dxpu vm: $1"
    /bin/poweroff -f
}
share() {
    mount -t 9p -o "trans=virtio,version=9p2000.L,msize=524288,$3" "$1" "$2" ||
        fail "cannot mount $2: the kernel needs 9p over virtio, built in or among its modules"
}

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
hostname -F /etc/hostname
for module in /early/*; do
    [ -f "$module" ] && insmod "$module"
done
# Devices that waited for a virtio IOMMU would otherwise get their drivers in the background.
[ -d /sys/module/virtio_iommu ] && for device in /sys/bus/pci/devices/*; do
    echo "${device##*/}" >/sys/bus/pci/drivers_probe
done
share debian /usr ro,cache=loose
grep -qs modules /sys/bus/virtio/devices/*/mount_tag && share modules "/lib/modules/$(uname -r)" ro,cache=loose
grep -qs share /sys/bus/virtio/devices/*/mount_tag && share share /share cache=mmap && cd /share

# Hot-plugged devices get their stock drivers, and the accelerator gets vfio-pci.
/usr/sbin/modprobe -a vfio-pci vfio_iommu_type1
echo '$MODALIAS=(pci|virtio):.* 0:0 600 @/usr/sbin/modprobe -qb "$MODALIAS"' >/etc/mdev.conf
mdev -d

ip link set lo up
if grep -qs 0x0001 /sys/bus/virtio/devices/*/device && /usr/sbin/modprobe virtio_net; then
    ip address add 10.0.2.15/24 dev eth0
    ip link set eth0 up
fi
ulimit -l unlimited

dxpu vm agent &
echo "This is $(hostname). Lent devices appear in lspci. Type exit to power off."
setsid cttyhack sh
sync
poweroff -f
